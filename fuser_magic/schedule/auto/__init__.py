"""The schedulers that choose transforms for the CPU and for a GPU."""
