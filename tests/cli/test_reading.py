"""Tests of file parsing and column type inference."""

import bz2
import csv
import datetime as dt
import gzip
import io
import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuboost.cli.io import base_source, text_source
from gpuboost.cli.io.reader import ColumnType, TypedReader
from gpuboost.cli.io.sources import open_source
from gpuboost.cli.options import FileOptions

PLAIN_CSV = "x,name,y\n1.5,Zoë,1\n-2000,None,0\n,b,1\n"
EXPECTED_COLUMNS = {"x": [1.5, -2000, None], "name": ["Zoë", "None", "b"], "y": [1, 0, 1]}
# Each variant encodes `EXPECTED_COLUMNS`.
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "byte-order mark": "\ufeff" + PLAIN_CSV,
    "crlf": PLAIN_CSV.replace("\n", "\r\n"),
    "cr": PLAIN_CSV.replace("\n", "\r"),
    "mixed line endings": PLAIN_CSV.replace("\n", "\r\n", 2).rstrip(),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "semicolons": PLAIN_CSV.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
    "thousands separator": PLAIN_CSV.replace("-2000", '"\u22122,000"'),
    "title": 'Loans, 2024\n\n"By region",,\nfrom,to,by\n' + PLAIN_CSV,
    "blank rows": PLAIN_CSV.replace("\n", "\n\n  \n,,\n"),
    "padded": PLAIN_CSV.replace(",", " , "),
    "quoted": PLAIN_CSV.replace("Zoë", ' "Zoë"'),
    "trailing commas": PLAIN_CSV.replace("\n", ",\n"),
    "sentinel NA": PLAIN_CSV.replace("\n,", "\nNA,"),
    "sentinel ?": PLAIN_CSV.replace("\n,", "\n?,"),
    "sentinel #N/A": PLAIN_CSV.replace("\n,", "\n#N/A,"),
    "sentinel null": PLAIN_CSV.replace("\n,", "\nnull,"),
}
SAMPLE_DATE = dt.datetime(2024, 3, 14)


def read_columns(content, file_name="data.csv", **file_options):
    """Write ``content`` (str or bytes) to a file, and return its named columns as lists."""
    path = Path(file_name)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with open_source(path, FileOptions(**file_options), ["y"]) as source:
        column_types = {
            name: ColumnType("any")
            for name in source.column_names
            if name not in source.unnamed_columns
        }
        reader = TypedReader(source, column_types)
        table = reader.read_table()
        assert reader.read_table() == table  # a second pass returns the same values
        return table.to_pydict()


def parse_column(values, **file_options):
    """Return ``values`` as read from one column of a semicolon-delimited file."""
    lines = [f"{value};1\n" for value in values]
    return read_columns("".join(["x;y\n", *lines]), **file_options)["x"]


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_produce_same_values(variant):
    assert read_columns(CSV_VARIANTS[variant]) == EXPECTED_COLUMNS


def test_file_name_is_not_expanded_as_glob_pattern():
    Path("it's 1xx.csv").write_text("x,name,y\n9,z,9\n")
    assert read_columns(PLAIN_CSV, "it's [1]*?.csv") == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("file_name", "compress"), [("data.csv.gz", gzip.compress), ("data.tsv.bz2", bz2.compress)]
)
def test_compressed_file_is_decompressed(file_name, compress):
    assert read_columns(compress(PLAIN_CSV.encode()), file_name) == EXPECTED_COLUMNS


def test_truncated_gzip_file_is_rejected():
    with pytest.raises(ValueError, match=r"Cannot read data\.csv\.gz"):
        read_columns(gzip.compress(PLAIN_CSV.encode() * 500)[:-12], "data.csv.gz")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_file_requires_encoding_option(encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read_columns(PLAIN_CSV.encode(encoding))
    assert read_columns(PLAIN_CSV.encode(encoding), encoding=encoding) == EXPECTED_COLUMNS


def test_file_without_header_uses_explicit_or_default_names():
    data_rows = PLAIN_CSV.partition("\n")[2]
    assert read_columns(data_rows, names="x, name, y") == EXPECTED_COLUMNS
    assert read_columns(data_rows, header=False)["column1"] == EXPECTED_COLUMNS["x"]


def test_blank_line_is_missing_value_in_single_column_file():
    assert read_columns("y\n1\n\n3\n") == {"y": [1, None, 3]}


def test_empty_rows_are_skipped_with_warning_unless_option_is_set(capsys):
    assert read_columns("x,y\n1,2\n,\n")["x"] == [1]
    assert "skipped 1 row of empty fields" in capsys.readouterr().err
    assert read_columns("x,y\n1,2\n,\n", keep_empty_rows=True)["x"] == [1, None]


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("", "is empty"),
        ("x,y\n", "has no rows"),
        ("x,x,y\n1,2,3\n", "more than one column named 'x'"),
        ("title\nx,y\n1,2\n3\n4,5\n", "line 4: expected 2 fields .* found 1"),
        ("x,y\n1,2\n3,4,5\n4,5\n", "line 3: expected 2 fields .* found 3"),
        ('x,y\n1,2\n3,"4\n4,5\n', "quote is not closed"),
        ('x,y\n1,"a\n2,"b\n3,c\n', "line 2: a quote is not closed"),
        ('x,y\n1,2\n3,"a', "line 3: a quote is not closed"),
        ('x,y\n"a\nb",1\n\n3\n', "line 5: expected 2 fields"),
        ("x,z,y\nSmith, John,Paris,\n", "line 2: expected 3 fields .* found 4"),
        ('x\ty\n1\t"a\n2\t12"\n', "line 2: .* --no-quoting or --quoting"),
        ("x;y\n1.5;1,5\n", "one decimal separator"),
    ],
)
def test_malformed_file_is_rejected(content, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        read_columns(content)


def read_raw_rows(content, **file_options):
    """Write ``content`` to a file, and return the unconverted fields of its data rows."""
    Path("data.csv").write_bytes(content.encode())
    with open_source(Path("data.csv"), FileOptions(**file_options), ["y"]) as source:
        batches = source.iter_batches(source.column_names)
        return [list(row.values()) for batch in batches for row in batch.to_pylist()]


@pytest.mark.parametrize("delimiter", [",", "\t", "§"])
def test_fields_are_preserved_at_every_block_boundary(monkeypatch, delimiter):
    fields = ["a\r\nb\n   \nc\rd", '"', 'a "b",\n""', "\ufeffa", "long " * 40, "§\t,", " a "]
    rows = [[field, field] for field in fields]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([["x", "y"], *rows])
    for block_length in range(1, 30, 3):
        monkeypatch.setattr(text_source, "_CHARACTERS_PER_BLOCK", block_length)
        assert read_raw_rows(content.getvalue(), delimiter=delimiter) == rows


def test_last_field_may_span_several_default_arrow_blocks():
    field = "a" * 2_200_000
    assert read_raw_rows(f"x,y\n1,b\n2,{field}") == [["1", "b"], ["2", field]]


@pytest.mark.parametrize("block_length", [1, 1000])
@pytest.mark.parametrize(
    ("content", "file_options", "expected_rows"),
    [
        ('x\ty\n"Big" store\t"a ""b"""\n', {}, [['"Big" store', 'a "b"']]),
        ('x\ty\n1\t"a\n2\t"b\n3\tc', {}, [["1", '"a'], ["2", '"b'], ["3", "c"]]),
        ('x\ty\n"a\tb"\t"c\nd"\n', {}, [["a\tb", "c\nd"]]),
        ('x\ty\n1\t"a\n2\t12"\n', {"quoting": False}, [["1", '"a'], ["2", '12"']]),
        ('x\ty\n1\t"a\n2\t12"\n', {"quoting": True}, [["1", "a\n2\t12"]]),
        ('x,y\n"Big" store,12" pipe\n', {}, [['"Big" store', '12" pipe']]),
        ('x,y\n "a,b" ,  "c\nd"\n', {}, [["a,b", "c\nd"]]),
        (",\n1,2\n", {"header": False}, [[None, None], ["1", "2"]]),
        ("\n1\n", {"header": False}, [[None], ["1"]]),
    ],
)
def test_quotes_and_empty_rows_are_read_exactly(
    monkeypatch, block_length, content, file_options, expected_rows
):
    monkeypatch.setattr(text_source, "_CHARACTERS_PER_BLOCK", block_length)
    assert read_raw_rows(content, **file_options) == expected_rows


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="requires /dev/fd")
@pytest.mark.parametrize("is_parquet", [False, True])
def test_pipe_is_read_if_temporary_directory_contains_equals_sign(monkeypatch, is_parquet):
    Path("y=7").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("y=7"))
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as pipe:
        if is_parquet:
            pq.write_table(pa.table(EXPECTED_COLUMNS), pipe)
        else:
            pipe.write(PLAIN_CSV.encode())
    with (
        open(read_descriptor),
        open_source(Path(f"/dev/fd/{read_descriptor}"), FileOptions()) as source,
    ):
        reader = TypedReader(source, dict.fromkeys(source.column_names, ColumnType("any")))
        assert reader.read_table().to_pydict() == EXPECTED_COLUMNS


def test_file_modified_between_passes_is_rejected():
    path = Path("data.csv")
    path.write_text("x,y\n1,2\n")
    with open_source(path, FileOptions()) as source:
        reader = TypedReader(source, {"x": ColumnType("any")})
        path.write_text("x,y\n1,2\ninvalid,3\n")
        with pytest.raises(ValueError, match="modified while it was being read"):
            reader.read_table()


def test_invalid_value_in_last_batch_of_numeric_column_is_rejected(monkeypatch):
    monkeypatch.setattr(base_source, "_MAX_ROWS_PER_BATCH", 256)
    monkeypatch.setattr(text_source, "_CHARACTERS_PER_BLOCK", 1000)
    values = [*range(2999), "invalid"]
    with pytest.raises(ValueError, match=r"'invalid' in row 3000.*--na invalid.*--categorical x"):
        parse_column(values)
    assert parse_column(values, na=["invalid"]) == [*range(2999), None]


def test_last_batch_can_determine_column_type(monkeypatch):
    monkeypatch.setattr(base_source, "_MAX_ROWS_PER_BATCH", 256)
    assert parse_column(["1.234"] * 600 + ["1,5"])[0] == 1234
    assert parse_column([""] * 600 + ["a"])[-2:] == [None, "a"]
    assert parse_column(["1"] * 600 + ["007"])[-2:] == ["1", "007"]
    assert parse_column(["01/02/2024"] * 600 + ["13/02/2024"])[0] == dt.datetime(2024, 2, 1)


@pytest.mark.parametrize(
    ("values", "error_pattern", "file_options", "expected_first_value"),
    [
        (["1.234", "5"], "--decimal", {"decimal": ","}, 1234),
        (["1,234", "5"], "--decimal", {"decimal": ","}, 1.234),
        (["1", "2", "?!"], "--na", {"na": ["?!"]}, 1),
        (["01/02/2024"], "%m/%d/%Y", {"date_format": "%m/%d/%Y"}, dt.datetime(2024, 1, 2)),
        (["13/02/24"], "--date-format", {"date_format": "%d/%m/%y"}, dt.datetime(2024, 2, 13)),
        (["2024-02-01", "2024-02-30"], "row 2", {"na": ["2024-02-30"]}, dt.datetime(2024, 2, 1)),
    ],
)
def test_ambiguous_or_invalid_value_requires_option(
    values, error_pattern, file_options, expected_first_value
):
    with pytest.raises(ValueError, match=error_pattern):
        parse_column(values)
    assert parse_column(values, **file_options)[0] == expected_first_value


@pytest.mark.parametrize("text", ["$1,200.50", "12%", "(3.5)"])
def test_numbers_with_units_are_not_read_as_categories(text):
    with pytest.raises(ValueError, match="contains mostly numbers"):
        parse_column([text])


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [
        ("2024-03-14", SAMPLE_DATE),
        ("2024/3/14", SAMPLE_DATE),
        ("14.03.2024", SAMPLE_DATE),
        ("3/14/2024", SAMPLE_DATE),
        ("14 March 2024", SAMPLE_DATE),
        ("14-MAR-2024", SAMPLE_DATE),
        ("Mar 14, 2024", SAMPLE_DATE),
        ("3/14/2024 2:30 PM", SAMPLE_DATE.replace(hour=14, minute=30)),
        ("2024-03-14T01:02:03.5", SAMPLE_DATE + dt.timedelta(seconds=3723.5)),
        ("2024-03-14T02:00:00+02:00", SAMPLE_DATE.replace(tzinfo=dt.UTC)),
        ("2024-03-14 00:00:00.123456789", SAMPLE_DATE.replace(microsecond=123456)),
        ("1 days 02:00:00", dt.timedelta(hours=26)),
        ("10:30", dt.timedelta(hours=10.5)),
        ("TRUE", True),
        ("1 234,5", 1234.5),
        ("1E-3", 0.001),
        ("-Infinity", float("-inf")),
    ],
)
def test_supported_value_formats_are_parsed(text, expected_value):
    assert parse_column([text, "NA"]) == [expected_value, None]


def test_parquet_column_types_are_preserved():
    expected_table = pa.table(
        {
            "grade": pa.DictionaryArray.from_arrays([1, 0], ["low", "high"], ordered=True),
            "amount": pa.array([0.1, 2], "float32"),
            "duration": [dt.timedelta(days=1)] * 2,
        }
    )
    pq.write_table(expected_table, "data.parquet")
    with open_source(Path("data.parquet"), FileOptions()) as source:
        column_types = dict.fromkeys(source.column_names, ColumnType("any"))
        table = TypedReader(source, column_types).read_table()
    assert table.to_pydict() == expected_table.to_pydict()
    assert table["grade"].chunk(0).dictionary.to_pylist() == ["low", "high"]
    assert table["grade"].type.ordered
    assert table["amount"].type == pa.float32()
