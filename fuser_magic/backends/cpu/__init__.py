"""The CPU back end: loop IR to explicit vector LLVM IR, machine code and threads."""
