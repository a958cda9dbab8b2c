"""Split delimited text into blocks of complete records, and validate their quotes.

Arrow's CSV parser does not validate quotes: it merges the rows after an unclosed quote into one
field, and reads ``"Big" store`` as ``Big store``. At its own block boundaries it also rejects a
long field, and may read a quoted CRLF as CR. It is exact on the blocks that this module yields.
"""

import csv
import io
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

# A quote that is still open after this many characters is considered unclosed.
_MAX_FIELD_LENGTH = 1 << 28
_QUOTED_TEXT = re.compile(r'"[^"]*+(?:""[^"]*+)*"(?!")')
_REST_OF_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)?")


class Record(NamedTuple):
    """A record with stripped ``fields``. It spans ``lines[start_line:end_line]`` of the file."""

    delimiter: str
    fields: list[str]
    start_line: int
    end_line: int


class RecordBlock(NamedTuple):
    """Complete records with RFC 4180 quoting, preceded by ``start_line`` lines of the file."""

    text: str
    delimiter: str
    start_line: int

    def iter_records(self) -> Iterator[Record]:
        """Yield the records with their line numbers, which Arrow does not report."""
        csv.field_size_limit(_MAX_FIELD_LENGTH)
        reader = csv.reader(io.StringIO(self.text, newline=""), delimiter=self.delimiter)
        start_line = self.start_line
        for row in reader:
            end_line = self.start_line + reader.line_num
            yield Record(self.delimiter, [field.strip() for field in row], start_line, end_line)
            start_line = end_line


class LineError(ValueError):
    """A syntax error in the line at the zero-based ``line_index`` of the file."""

    def __init__(self, line_index: int, message: str) -> None:
        super().__init__(f"line {line_index + 1}: {message}")


def _count_line_breaks(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


class RecordBlockReader:
    """Reads blocks from ``stream``, which must be opened with ``newline=""``.

    A field is quoted if it is a quoted string with optional padding, which is removed. A field such
    as ``"Big" store`` is literal text, and is escaped.

    Parameters
    ----------
    stream : text stream
        The file, positioned at its start.
    delimiter : str
        The field delimiter.
    quoting : bool or None
        False makes every quote literal. None allows unbalanced literal quotes if ``delimiter`` is a
        tab, since many TSV writers do not quote.
    start_line : int
        The number of lines to skip.
    n_columns : int, optional
        The field count of a record. If it is None, malformed quotes are literal and never an error.
    """

    def __init__(
        self,
        stream: IO[str],
        delimiter: str,
        quoting: bool | None,
        start_line: int,
        n_columns: int | None = None,
    ) -> None:
        self._stream = stream
        self._delimiter = delimiter
        self._quoting = quoting
        self._start_line = start_line
        self._n_columns = n_columns
        self._may_be_unquoted = quoting is None and delimiter == "\t"
        self._padding = " \t".replace(delimiter, "")
        self._text = ""  # the current block and any lookahead; it ends at the end of a line

        separators = re.escape(delimiter) + r"\r\n"
        self._unquoted_text = re.compile(f"[^{separators}]*")
        self._field_end = re.compile(f"[{self._padding}]*(?![^{separators}])")
        content = r'[^"\t]*+' if self._may_be_unquoted else '[^"]*+'
        quoted_field = f'(?<![^{separators}])"{content}(?:""{content})*"(?![^{separators}])'
        inner_quote = f'(?<=[^{separators}{self._padding}])"[^{separators}]*+'
        # Text that requires no change. The repetition limit bounds the matcher's stack.
        regular_fields = f'(?:[^"]*+(?:{quoted_field}|{inner_quote})){{0,4096}}'
        self._regular_text = re.compile(("" if quoting is False else regular_fields) + '[^"]*+')

    def _find_match_end(self, pattern: re.Pattern[str], start: int) -> int:
        match = pattern.match(self._text, start)
        return match.end() if match else start

    def _create_error(self, index: int, message: str) -> LineError:
        return LineError(self._start_line + _count_line_breaks(self._text[:index]), message)

    def _read_until_closing_quote(self) -> None:
        lookahead = io.StringIO(newline="")
        while lookahead.tell() < _MAX_FIELD_LENGTH and (line := self._stream.readline()):
            lookahead.write(line)
            if '"' in line.replace('""', ""):
                break
        self._text += lookahead.getvalue()

    def _spans_complete_rows(self, start: int, end: int) -> bool:
        """Return whether each line of ``_text[start:end]`` is a row if quotes are literal."""
        line_start = self._text.rfind("\n", 0, start) + 1
        line_start = max(line_start, self._text.rfind("\r", line_start, start) + 1)
        lines = self._text[line_start : self._find_match_end(_REST_OF_LINE, end)]
        return all(
            line.count(self._delimiter) + 1 == self._n_columns
            for line in re.findall(r"[^\r\n]+", lines)
        )

    def _match_quoted_field(self, quote_index: int) -> tuple[str, int] | None:
        """Return the quoted string at ``quote_index`` and its field's end, if it is a field."""
        if not _QUOTED_TEXT.match(self._text, quote_index):
            self._read_until_closing_quote()
        quoted = _QUOTED_TEXT.match(self._text, quote_index)
        if not quoted or not (field_end := self._field_end.match(self._text, quoted.end())):
            return None
        if (
            self._may_be_unquoted
            and self._delimiter in quoted[0]
            and _count_line_breaks(quoted[0])
            and self._spans_complete_rows(*quoted.span())
        ):
            raise self._create_error(
                quote_index,
                "a quote may be literal text, or may open a field that spans several lines: "
                "pass --no-quoting or --quoting",
            )
        return quoted[0], field_end.end()

    def _normalize_field(self, start: int, quote_index: int) -> tuple[str, int]:
        """Return the RFC 4180 form and the end of a field that starts with a quote."""
        if self._quoting is not False and (quoted_field := self._match_quoted_field(quote_index)):
            return quoted_field
        end = self._find_match_end(self._unquoted_text, quote_index)
        field = self._text[start:end]
        is_literal = self._quoting is False or self._may_be_unquoted or self._n_columns is None
        if not is_literal and (field.count('"') % 2 or field.rstrip().endswith('"')):
            raise self._create_error(
                quote_index,
                'a quote is not closed at the end of its field. Inside a quoted field, write " as '
                '""; if quotes are literal text, pass --no-quoting.',
            )
        return '"' + field.replace('"', '""') + '"', end

    def _normalize_block(self) -> tuple[str, int]:
        """Return the records that start in ``_text``, normalized, and their end in ``_text``."""
        block_end = len(self._text)
        segments = []
        position = 0
        while match := self._regular_text.match(self._text, position, block_end):
            if match.end() == block_end:
                segments.append(match[0])
                break
            quote_index = match.end()
            prefix = match[0].rstrip(self._padding)
            start = position + len(prefix)
            if start == 0 or self._text[start - 1] in (self._delimiter, "\r", "\n"):
                field, position = self._normalize_field(start, quote_index)
            else:  # a quote inside an unquoted field is literal
                position = self._find_match_end(self._unquoted_text, quote_index)
                field = self._text[start:position]
            segments += [prefix, field]
            if position > block_end:
                block_end = self._find_match_end(_REST_OF_LINE, position)
        return "".join(segments), block_end

    def iter_blocks(self, block_length: int) -> Iterator[RecordBlock]:
        """Yield the blocks, of about ``block_length`` characters. Raises ``LineError``."""
        for _ in range(self._start_line):
            if not self._stream.readline():
                return
        while True:
            self._text += self._stream.read(block_length) + self._stream.readline()
            if not self._text:
                return
            text, block_end = self._normalize_block()
            yield RecordBlock(text, self._delimiter, self._start_line)
            self._start_line += _count_line_breaks(text)
            self._text = self._text[block_end:]
