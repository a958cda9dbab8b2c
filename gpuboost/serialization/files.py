"""Model files: format detection, dispatch to the readers and writers, and atomic writes."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from gpuboost.model.model import Model
from gpuboost.parameters.validation import validate_choice
from gpuboost.serialization import json_format

_LARGE_FILE_BYTES = 1 << 24
_PROBE_BYTES = 256  # read from both ends of a large file
_BOM_AND_WHITESPACE = b"\xef\xbb\xbf \t\r\n"
_UBJSON_PATTERN = re.compile(rb"\{[iUIlL#]")
# Never matches a gpuboost file: its objects have fixed keys, and quotes in strings are escaped.
_XGBOOST_JSON_PATTERN = re.compile(rb'"gradient_booster"\s*:\s*\{')
_CATBOOST_PATTERN = re.compile(rb'"features_info"\s*:\s*\{')
_LIGHTGBM_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*tree\s+version=")
# By the pattern that it starts with, why a known format cannot be loaded.
_UNSUPPORTED_FORMATS = {
    rb"binf": "XGBoost's old binary format. Save it from XGBoost as .json or .ubj",
    rb"CBM1": 'CatBoost\'s binary format (.cbm). Save it from CatBoost with format="json"',
    rb'\{\s*"name"\s*:\s*"tree"': "the format of LightGBM's dump_model. Use its save_model",
    rb"\x08[\x01-\x7f][\x12\x3a]": "the ONNX format, which gpuboost only writes",
    rb"\x80[\x02-\x05]": "the pickle format. Use pickle.load or joblib.load, and then save_model",
}
_FORMATS_BY_SUFFIX = {".onnx": "onnx", ".ubj": "xgboost"}


def _check_format_is_supported(head: bytes, source: str) -> None:
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, head):
            raise ValueError(f"Cannot load a model from {source}: it is in {description}")


def deserialize_model(content: bytes, source: str) -> Model:
    """Detect the format of ``content`` and parse it. ``source`` names it in error messages."""
    _check_format_is_supported(content, source)
    if _LIGHTGBM_PATTERN.match(content):
        from gpuboost.serialization.lightgbm import importer as lightgbm_importer

        return lightgbm_importer.loads(content, source)
    is_binary = bool(_UBJSON_PATTERN.match(content))
    if is_binary or _XGBOOST_JSON_PATTERN.search(content):
        from gpuboost.serialization.xgboost import importer

        return importer.loads(content, source, is_binary)
    if _CATBOOST_PATTERN.search(content):
        from gpuboost.serialization.catboost import importer as catboost_importer

        return catboost_importer.loads(content, source)
    return json_format.loads(content, source)


def read_model_file(path: str | os.PathLike[str]) -> Model:
    """Load a model file in any supported format.

    A large file must be LightGBM's, or start with "{" and end with "}". This is checked first, so
    that a truncated or unrelated file is rejected without being read into memory.
    """
    source = repr(os.fspath(path))
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > _LARGE_FILE_BYTES:
            head = file.read(_PROBE_BYTES).lstrip(_BOM_AND_WHITESPACE)
            file.seek(-_PROBE_BYTES, os.SEEK_END)
            tail = file.read().rstrip()
            _check_format_is_supported(head, source)
            if not (
                _LIGHTGBM_PATTERN.match(head) or (head.startswith(b"{") and tail.endswith(b"}"))
            ):
                raise ValueError(
                    f"Cannot load a model from {source}: it is truncated or is not a model file"
                )
            file.seek(0)
        return deserialize_model(file.read(), source)


def serialize_model(model: Model, format: str, path: str | os.PathLike[str] = "") -> bytes:
    """Return ``model`` serialized in ``format``.

    Nothing is written to ``path``. Its suffix ".ubj" selects UBJSON for "xgboost" and "treelite".
    """
    if validate_choice("format", format, "gpuboost", "xgboost", "treelite", "onnx") == "gpuboost":
        return json_format.dumps(model)
    if format == "onnx":
        from gpuboost.serialization.onnx import exporter as onnx_exporter

        return onnx_exporter.dumps(model)
    from gpuboost.serialization.xgboost import exporter as xgboost_exporter

    return xgboost_exporter.dumps(model, format, is_binary=Path(path).suffix.lower() == ".ubj")


def write_model_file(model: Model, path: str | os.PathLike[str], format: str | None = None) -> None:
    """Save ``model`` atomically. If ``format`` is None, the suffix of ``path`` selects it."""
    suffix = Path(path).suffix.lower()
    if format is not None or suffix not in _FORMATS_BY_SUFFIX:
        content = serialize_model(model, "gpuboost" if format is None else format, path)
    else:
        try:
            content = serialize_model(model, _FORMATS_BY_SUFFIX[suffix], path)
        except ValueError as error:
            raise ValueError(
                f"{error}. The suffix {suffix} selected this format; "
                "a .json path saves any model in gpuboost's format"
            ) from None
    write_file_atomically(path, content)


def _is_stream(path: Path) -> bool:
    """Return whether ``path`` is a pipe, a device or an open file descriptor, such as /dev/stdout.

    A descriptor can refer to a regular file, which its owner would no longer see if it is replaced.
    """
    if not path.exists():
        return False
    if not path.is_file():
        return True
    descriptor_directory = Path("/dev/fd").resolve()
    while path.parent.resolve() != descriptor_directory:
        if not path.is_symlink():
            return False
        path = path.parent / path.readlink()
    return True


@contextlib.contextmanager
def replace_file_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file that replaces ``path`` if the ``with`` block succeeds.

    Symbolic links are followed, and an existing file's permissions are preserved. An ``OSError``
    about the temporary file is raised again with ``path`` as its filename.

    A pipe, a device or an open file descriptor cannot be replaced, so its own path is yielded.
    """
    if _is_stream(Path(path)):
        yield Path(path)
        return
    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.touch(exist_ok=False)
        if target_path.is_file():
            shutil.copymode(target_path, temporary_path)
        yield temporary_path
        with open(temporary_path, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    except OSError as error:
        is_about_other_file = str(error.filename or temporary_path) != str(temporary_path)
        if error.errno is None or is_about_other_file:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_file_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
