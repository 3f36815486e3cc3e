"""Stand-ins for arrays and Python values, on which operations build a graph and compute nothing."""
