"""From Python source and live values to a graph and a program."""
