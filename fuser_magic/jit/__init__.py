"""Runs Python code as it was written, except for the stretches of array work, which become graphs."""
