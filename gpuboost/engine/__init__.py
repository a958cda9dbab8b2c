"""Run a fit: configuration, callbacks, parameter search, progress and Dask clusters."""
