"""Groups of command-line options that several commands share.

Typer derives a flag from the name of its dataclass field unless ``Option`` declares one, so
renaming such a field changes the command-line interface.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from typing import Annotated, Any

from typer import Option


def create_columns_option(help_text: str, *flags: str) -> Any:
    """Return a Typer option whose value is a comma-separated list of column names."""
    return Option(*flags, metavar="COLUMNS", help=help_text)


@dataclass(frozen=True)
class FileOptions:
    """Options for parsing an input file.

    An unset option is inferred from the file. If the file is ambiguous, reading it is an error.
    """

    delimiter: Annotated[str | None, Option(help="Field delimiter: one character, or tab.")] = None
    decimal: Annotated[str | None, Option(help="Decimal separator: . or ,")] = None
    encoding: Annotated[str, Option(help="Text encoding, such as cp1252 or utf-16.")] = "utf-8"
    date_format: Annotated[str | None, Option(help="Date format, such as %d/%m/%Y.")] = None
    na: Annotated[list[str] | None, Option(help="A value to read as missing. Repeatable.")] = None
    skip: Annotated[int | None, Option(min=0, help="Number of lines before the header.")] = None
    header: Annotated[
        bool, Option(help="Without a header, columns are named column1, column2, ...")
    ] = True
    names: Annotated[
        str | None, create_columns_option("Column names for a file without a header.")
    ] = None
    quoting: Annotated[
        bool | None, Option(help="Whether quotes enclose fields, or are always literal text.")
    ] = None
    keep_empty_rows: Annotated[
        bool | None,
        Option(
            "--keep-empty-rows/--skip-empty-rows",
            help="Read a row of empty fields as missing values. Default: in predict and explain.",
        ),
    ] = None

    @property
    def has_header_row(self) -> bool:
        """Whether the column names of a text file are read from the file."""
        return self.header and not self.names


class Task(StrEnum):
    """The learning task, which selects the estimator class."""

    CLASSIFICATION = "classification"
    REGRESSION = "regression"
    RANKING = "ranking"


@dataclass(frozen=True)
class ColumnRoles:
    """Options that assign roles and types to the columns of a labeled file."""

    target: Annotated[str, Option("--target", "-t", help="The column to predict.")]
    task: Annotated[Task | None, Option(help="Default: inferred from the target.")] = None
    drop: Annotated[list[str] | None, create_columns_option("Columns to exclude.")] = None
    ids: Annotated[
        list[str] | None,
        create_columns_option(
            "Columns to exclude, which predict copies to its output. Validation keeps the rows of "
            "a repeating ID together.",
            "--id",
        ),
    ] = None
    categorical: Annotated[
        list[str] | None, create_columns_option("Columns to read as categories.")
    ] = None
    numeric: Annotated[list[str] | None, create_columns_option("Columns to read as numbers.")] = (
        None
    )
    ordered: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=LOW,...,HIGH", help="An ordered categorical column. Repeatable."),
    ] = None
    weight: Annotated[str | None, Option(help="The column of row weights.")] = None
    query: Annotated[str | None, Option(help="The column of query IDs, for ranking.")] = None
    group: Annotated[
        str | None, Option(help="A column to exclude, whose groups validation keeps together.")
    ] = None
    time: Annotated[
        str | None, Option(help="A column of dates or numbers. Validation uses the latest rows.")
    ] = None
    drop_unlabeled: Annotated[
        bool, Option("--drop-unlabelled", help="Exclude rows whose target is missing.")
    ] = False


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of each dataclass parameter of ``command`` as separate Typer options.

    The returned wrapper has the flattened signature. It builds the dataclass instances from its
    keyword arguments and passes them to ``command``.
    """
    command_parameters = inspect.signature(command).parameters
    fields_by_group = {}
    flat_parameters: list[inspect.Parameter] = []
    for name, parameter in command_parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            fields_by_group[name] = inspect.signature(parameter.annotation).parameters
            flat_parameters.extend(fields_by_group[name].values())
        else:
            flat_parameters.append(parameter)

    @functools.wraps(command)
    def call_command(**kwargs: Any) -> None:
        for group_name, field_names in fields_by_group.items():
            group_class = command_parameters[group_name].annotation
            field_values = {field_name: kwargs.pop(field_name) for field_name in field_names}
            kwargs[group_name] = group_class(**field_values)
        command(**kwargs)

    call_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    )
    call_command.__annotations__ = {
        parameter.name: parameter.annotation for parameter in flat_parameters
    }
    return call_command
