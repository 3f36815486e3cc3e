"""Gives each tensor of a group its loops, by transforms and replay, and nests those loops."""
