"""CSV and TSV: choosing the delimiter, and making sure that it cuts no prompt."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pdsf_lens.errors import Refusal

from ._checks import MAX_FILE_BYTES
from ._grid import (
    HEADER_SEARCH_ROWS,
    HeaderRow,
    Row,
    filled_rows,
    find_header,
    is_blank,
    table_of_rows,
)
from ._table import Table, is_text_name

DELIMITERS = (",", ";", "\t", "|")
# The ASCII unit separator, which prompts do not hold: a one-column file is never split.
_ONE_COLUMN = "\x1f"


def read_delimited(
    content: str, usual: str, *, text: str | None, header: HeaderRow, delimiter: str | None
) -> Table:
    """Return the table in CSV or TSV text. `usual` is the delimiter that its format implies."""
    if delimiter is not None and len(delimiter) != 1:
        raise Refusal(f"delimiter={delimiter!r} must be a single character, such as ';'.")
    with _long_fields():
        chosen = delimiter or _delimiter(content, usual, text, header)
        rows = filled_rows(_rows(content, chosen, strict=True))
    table = table_of_rows(rows, text, header)
    if delimiter is None:
        _check_padding(table, text, chosen)
    if top := find_header(rows, text, header):
        _check_widths([row for row in rows if row.number > top.number], top, chosen)
    elif len({len(row.cells) for row in rows}) > 1:
        raise Refusal(
            f"The rows have different numbers of cells. Quote the prompts that hold {chosen!r}, "
            "or pass format='text' to take each whole line as a prompt."
        )
    return table


@contextmanager
def _long_fields() -> Iterator[None]:
    """Lift the csv module's process-wide limit on a field, which is below ours on a prompt."""
    previous = csv.field_size_limit(MAX_FILE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _rows(content: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise Refusal(
            f"Row {line} opens a quote that does not end with its cell. Put the whole cell in "
            'quotes and double the quotes inside it, as in """Stop,"" she said."'
        ) from error


def _delimiter(content: str, usual: str, text: str | None, header: HeaderRow) -> str:
    """Return the delimiter that splits the earliest header into the most names."""
    if header is None:
        return usual
    count = HEADER_SEARCH_ROWS if header == "auto" else header
    headers = {}
    for delimiter in (usual, *DELIMITERS):
        rows = (row for row in _rows(content, delimiter, strict=False) if row.filled)
        if top := find_header(list(itertools.islice(rows, count)), text, header):
            headers[delimiter] = top
    if not headers:
        return usual
    splitting = {key: top for key, top in headers.items() if len(top.cells) > 1}
    return min(
        splitting,
        key=lambda key: (headers[key].filled == 1, headers[key].number, -headers[key].filled),
        default=_ONE_COLUMN,
    )


def _check_widths(body: Sequence[Row], top: Row, delimiter: str) -> None:
    named = max(at for at, cell in enumerate(top.cells) if not is_blank(cell)) + 1
    # An empty last cell is harmless on every row, but on some it is a prompt's final comma.
    width = max(len(top.cells), min((len(row.cells) for row in body), default=0))
    for row in body:
        if len(row.cells) > width or not all(map(is_blank, row.cells[named:])):
            raise Refusal(
                f"Row {row.number} has {len(row.cells)} cells, but the header names {named}. "
                f"Put quotes around a prompt that holds {delimiter!r}, or name every column."
            )


def _check_padding(table: Table, text: str | None, delimiter: str) -> None:
    for name, cells in zip(table.names[1:], table.columns[1:], strict=True):
        if not (name.startswith(" ") and is_text_name(name, text)):
            continue
        if 2 * sum((cell or "").startswith(" ") for cell in cells) > len(cells):
            raise Refusal(
                f"A space follows {delimiter!r} in the header and most rows, so it may or may not "
                f"start each prompt. Remove it, or pass delimiter={delimiter!r} to keep it."
            )
