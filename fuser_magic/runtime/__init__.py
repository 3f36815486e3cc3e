"""What compiled programs need at run time: kernel caches, buffers, interrupts and floating-point errors."""
