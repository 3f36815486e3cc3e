"""Plans a graph's kernels, finds or compiles their code, and runs them."""
