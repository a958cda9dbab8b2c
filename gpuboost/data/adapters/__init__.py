"""Adapters that read arrays, data frames, batches, Parquet and Dask collections as tables."""
