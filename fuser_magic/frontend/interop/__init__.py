"""Adapters for the arrays of pandas, xarray and Dask, and for memory maps."""
