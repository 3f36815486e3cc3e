"""The tracer, which evaluates steps abstractly."""
