"""Select the reader of a path or a URI that is passed to ``DMatrix``."""

import os
from typing import Any

from gpuboost.data.adapters.table import Table
from gpuboost.data.adapters.text_files import parse_uri, read_text_file
from gpuboost.serialization import dmatrix_file

_PARQUET_SIGNATURE = b"PAR1"
_XGBOOST_SIGNATURE = b"\x01\xab\xff\xff"


def read_data_file(source: Any, n_columns: int | None) -> tuple[Table, dict[str, Any]] | None:
    """Return the table and the ``DMatrix`` arguments of a text file or a ``save_binary`` file.

    Returns None if ``source`` is not a path, or is Parquet, which is read in batches.
    ``n_columns`` is the number of columns that the user declared, if any.
    """
    if not isinstance(source, str | os.PathLike):
        return None
    path, options = parse_uri(os.fspath(source))
    if options and options != {"format": "binary"}:
        return read_text_file(path, options, n_columns)
    if not options and os.path.isdir(path):
        return None
    with open(path, "rb") as file:
        signature = file.read(len(dmatrix_file.SIGNATURE))
    if signature == _XGBOOST_SIGNATURE:
        raise ValueError(
            f"{path!r} is in XGBoost's own DMatrix format, which is not supported: "
            "create the DMatrix from the original data"
        )
    if options or signature == dmatrix_file.SIGNATURE:
        return dmatrix_file.read_dmatrix_file(path)
    if signature != _PARQUET_SIGNATURE:
        raise ValueError(
            f"{path!r} is not Parquet or a file from DMatrix.save_binary. "
            'For a text file, append "?format=libsvm" or "?format=csv" to the path'
        )
    return None
