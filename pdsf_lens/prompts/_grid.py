"""From rows of cells to a table, for CSV, TSV and xlsx alike: finding and checking the header."""

from collections.abc import Iterable
from itertools import islice
from typing import Literal, NamedTuple

import pandas as pd

from pdsf_lens.errors import Refusal, warn

from ._checks import check_count, check_table
from ._columns import GROUP_NAMES, TEXT_NAMES, is_text_name, number, plain

HeaderRow = int | Literal["auto"] | None

# How many filled rows are searched for the header: room for any title and notes above it.
SEARCH_ROWS = 50


class Row(NamedTuple):
    """A row's number in the file, from 1, and its cells."""

    at: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells hold something."""
        return sum(bool(cell.strip()) for cell in self.cells)


def filled_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the rows that hold something, stopping as soon as a limit is passed."""
    kept, cells = [], 0
    for row in rows:
        cells += len(row.cells) or 1
        if row.filled:
            kept.append(row)
        check_table(len(kept) - SEARCH_ROWS, cells)
    return kept


def named_row(rows: list[Row], text: str | None) -> Row | None:
    """Return the first row with a cell that could name the prompts' column."""
    first = islice(rows, SEARCH_ROWS)
    return next((row for row in first if any(is_text_name(c, text) for c in row.cells)), None)


def find_header(rows: list[Row], text: str | None, header: HeaderRow) -> Row | None:
    """Return the row that names the columns, or None when no row does."""
    if header != "auto":
        return next((row for row in rows if row.at == header), None)
    rows, named = rows[:SEARCH_ROWS], named_row(rows, text)
    wide = [row for row in rows if row.filled > 1]
    # A lone "Prompts" above a wider header is a title.
    tried = [row for row in wide if row.at >= named.at][:1] if named else wide
    found = next((row for row in tried if is_header(row, text, rows)), named)
    if found or text or len(rows) < 2 or any(len(row.cells) > 1 for row in rows):
        return found
    word, *sentences = (row.cells[0].strip() for row in rows)
    return rows[0] if word.isidentifier() and all(" " in cell for cell in sentences) else None


def is_header(row: Row, text: str | None, rows: Iterable[Row] = ()) -> bool:
    """Whether a row is short names, with a known one among them or one that stands over numbers."""
    names = [cell for cell in row.cells if not is_text_name(cell, text)]
    if any(len(name.split()) > 3 or name.endswith((".", "?", "!")) for name in names):
        return False
    if text is not None or any(plain(cell) in TEXT_NAMES[0] for cell in row.cells):
        return len(names) < len(row.cells)
    if any(cell.startswith(" ") for cell in row.cells):  # as in a sentence cut at its commas
        return any(plain(cell) in GROUP_NAMES for cell in row.cells)
    below = zip(*(other.cells for other in rows if other.at > row.at), strict=False)
    return any(is_text_name(c, None) or plain(c) in GROUP_NAMES for c in row.cells) or any(
        name and number(name) is None and None not in map(number, cells)
        for name, cells in zip(row.cells, below, strict=False)
    )


def table_of_rows(rows: list[Row], text: str | None, header: HeaderRow) -> pd.DataFrame:
    """Return the columns below the header. With no header they are named "1", "2" and so on."""
    if not rows:
        check_count(0)
    if header is None:
        names = [str(at + 1) for at in range(max(len(row.cells) for row in rows))]
    elif top := find_header(rows, text, header):
        if header == "auto":
            _check_header(top, rows, text)
        # Files joined end to end repeat their header, and its byte-order mark.
        names, rows = top.cells, [row for row in rows if row.at > top.at]
        rows = [row for row in rows if [cell.lstrip("\ufeff") for cell in row.cells] != names]
    elif header == "auto":
        wanted = "'prompt' or 'text'" if text is None else repr(text)
        raise Refusal(f"No header names a column {wanted}. {_ask_for_header(rows)}")
    else:
        raise Refusal(f"Row {header} is empty. Set header= to the header's row, from 1.")
    check_table(len(rows), len(rows) * len(names))
    cells = [(row.cells + [""] * len(names))[: len(names)] for row in rows]
    return pd.DataFrame(cells, [f"row {row.at}" for row in rows], names, dtype=object)


def _check_header(top: Row, rows: list[Row], text: str | None) -> None:
    """Refuse a header that could as well be a prompt's row or a title."""
    above, below = rows[: rows.index(top)], rows[rows.index(top) + 1 :]
    titles = all(row.filled < top.filled for row in above) or [r.filled for r in above] == [1]
    if not titles and above[-1].at == top.at - 1:
        raise Refusal(
            f"Row {top.at} looks like a header, but the rows above it look like prompts. Pass "
            f"header={top.at} if they are only notes. {_ask_for_header(rows)}"
        )
    # "text" alone may be a group's label, so it counts only when it is all that a row holds.
    if below and (is_header(below[0], text or "prompt") or below[0].cells == ["text"]):
        raise Refusal(
            f"Rows {top.at} and {below[0].at} both look like the header. "
            "Remove one, or give the header's row number with header=."
        )
    if text is None and _names_a_label(top, below):
        raise Refusal(f"Row {top.at} could be a prompt and its label. {_ask_for_header(rows)}")
    if top.filled == 1 and not named_row([top], text):
        warn(f"{top.cells[0]!r} is taken as the header. If it is a prompt, put 'prompt' above it.")


def _names_a_label(top: Row, below: list[Row]) -> bool:
    """Whether "text" or the like heads single words, and recurs or stands beside sentences."""
    body = (row.cells for row in below if row.cells != top.cells)
    columns = list(zip(top.cells, *body, strict=False))
    prose = any(all(" " in cell.strip() for cell in column[:2]) for column in columns)
    return any(
        (prose or name in cells) and not any(" " in cell.strip() for cell in cells)
        for name, *cells in columns
        if cells and is_text_name(name, None) and not plain(name).startswith("prompt")
    )


def _ask_for_header(rows: list[Row]) -> str:
    """Offer `header=None` only for rows that are cut evenly, and not at a sentence's commas."""
    first = rows[0].cells
    cut = any(len(r.cells) != len(first) or any(c[:1] == " " for c in r.cells) for r in rows)
    longest = first.index(max(first, key=len)) + 1
    unsplit = len(first) == 1 and set(first[0]) & set(";\t|")
    option = "" if cut or unsplit else f", or pass header=None and text='{longest}'"
    return (
        f"Is {first!r:.120} the header? If so, name the prompts' column with text=. "
        f"If not, add a header{option}."
    )
