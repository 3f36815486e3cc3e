"""Array work as a graph of a few kinds of node, free of Python and of NumPy's spellings."""
