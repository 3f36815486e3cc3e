"""The CUDA back end: loop IR to CUDA C++, and that to a loaded module."""
