"""Input and output of CSV, TSV and Parquet files, including column type inference."""
