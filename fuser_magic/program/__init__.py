"""The IR above kernels: what a compiled region allocates, launches, repeats and stores."""
