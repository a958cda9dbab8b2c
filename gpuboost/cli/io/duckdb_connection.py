"""Create the DuckDB connections that parse dates and durations."""

import duckdb


def connect_duckdb() -> duckdb.DuckDBPyConnection:
    """Return a single-threaded connection that never downloads or autoloads extensions."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": 1,
        }
    )
    connection.execute("SET enable_progress_bar = false")
    return connection
