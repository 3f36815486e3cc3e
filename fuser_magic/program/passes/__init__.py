"""The passes over the program IR."""
