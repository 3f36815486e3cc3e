"""Complex arithmetic on pairs of real nodes: the `formulas`, `probes` for those that NumPy uses, and the `rules`."""
