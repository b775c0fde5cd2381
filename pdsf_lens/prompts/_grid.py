"""Finding the header in rows of cells, for CSV, TSV and xlsx alike."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from pdsf_lens.errors import Refusal

from ._checks import MAX_PROMPTS, check_cells, check_count
from ._table import Table, is_plain_header, is_text_name

HeaderRow = int | Literal["auto"] | None

# How many filled rows are searched for the header: room for any title and notes above it.
HEADER_SEARCH_ROWS = 50


class Row(NamedTuple):
    """A row's cells and its number in the file, from 1."""

    number: int
    cells: Sequence[Any]

    @property
    def filled(self) -> int:
        """How many cells hold something."""
        return sum(not is_blank(cell) for cell in self.cells)


def is_blank(cell: Any) -> bool:
    """Whether a cell is empty or only whitespace."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def filled_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the rows that hold something, stopping as soon as a limit is passed."""
    kept, cells = [], 0
    for row in rows:
        cells += len(row.cells) or 1
        check_cells(cells)
        if row.filled:
            kept.append(row)
        if len(kept) > MAX_PROMPTS + HEADER_SEARCH_ROWS:
            check_count(len(kept))
    return kept


def find_header(rows: Sequence[Row], text: str | None, header: HeaderRow) -> Row | None:
    """Return the row that names the columns, or None when no row does."""
    if header != "auto":
        return next((row for row in rows if row.number == header), None)
    found = None
    for row in rows[:HEADER_SEARCH_ROWS]:
        if found is None and any(is_text_name(cell, text) for cell in row.cells):
            found = row
        if found and row.filled > 1:
            # A lone "Prompts" above a wider header is a title.
            return row if is_plain_header(row.cells, text) else found
    return found


def table_of_rows(rows: Sequence[Row], text: str | None, header: HeaderRow) -> Table:
    """Return the columns below the header. With no header they are named "1", "2" and so on."""
    if not rows:
        check_count(0)
    if header is None:
        names = [str(at + 1) for at in range(max(len(row.cells) for row in rows))]
        body = list(rows)
    else:
        top = _checked_header(rows, text, header)
        names = [cell if isinstance(cell, str) else "" for cell in top.cells]
        body = [row for row in rows if row.number > top.number]
        if top.filled > 1:
            # Files joined end to end repeat their header.
            body = [row for row in body if row.cells != top.cells]
    check_cells(len(names) * len(body))
    columns = [
        [row.cells[at] if at < len(row.cells) else None for row in body] for at in range(len(names))
    ]
    return Table(names, columns, [f"row {row.number}" for row in body])


def _checked_header(rows: Sequence[Row], text: str | None, header: HeaderRow) -> Row:
    top = find_header(rows, text, header)
    if top is None and header != "auto":
        raise Refusal(f"Row {header} is empty. Set header= to the header's row, from 1.")
    if top is None:
        wanted = "'prompt' or 'text'" if text is None else repr(text)
        raise Refusal(
            f"No header names a column {wanted}; the first row is {list(rows[0].cells)!r:.120}. "
            "Put 'prompt' above the prompts, name their column with text=, or pass header=None "
            "if there is no header."
        )
    if header == "auto":
        _check_no_other_reading(rows, top, text)
    return top


def _check_no_other_reading(rows: Sequence[Row], top: Row, text: str | None) -> None:
    above = [row for row in rows if row.number < top.number]
    narrower = all(row.filled < top.filled for row in above)
    one_line = len(above) == 1 and above[0].filled == 1
    if not (narrower or one_line or above[-1].number < top.number - 1):
        raise Refusal(
            f"Row {top.number} looks like a header, but the rows above it look like prompts. "
            f"Pass header={top.number} to skip them, or put a header in the first row."
        )
    for below in rows[len(above) + 1 : len(above) + 2]:
        # "text" alone may be a group's label, so it counts only in the prompts' own column.
        again = any(
            is_text_name(cell, text or "prompt") or (is_text_name(name, text) and cell == "text")
            for name, cell in zip_longest(top.cells, below.cells)
        )
        if again and is_plain_header(below.cells, text):
            raise Refusal(
                f"Rows {top.number} and {below.number} both look like the header. "
                "Remove one, or give the header's row number with header=."
            )
