"""Evaluates steps abstractly, as far as they go, and turns what it saw into a region."""
