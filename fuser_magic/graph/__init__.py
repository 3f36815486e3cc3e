"""The graph IR: array work as a few kinds of node, independent of how NumPy spells it."""
