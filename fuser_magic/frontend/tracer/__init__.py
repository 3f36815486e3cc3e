"""The tracer: an abstract interpreter of Python's syntax tree, which records a region."""
