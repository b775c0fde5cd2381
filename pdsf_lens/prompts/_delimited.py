"""CSV, TSV and plain text: choosing the delimiter, and making sure that it cuts no prompt."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice, pairwise

import pandas as pd

from pdsf_lens.errors import Refusal, warn

from ._checks import MAX_FILE_BYTES
from ._columns import is_text_name, number
from ._grid import SEARCH_ROWS, HeaderRow, Row, filled_rows, find_header, is_header, table_of_rows

_DELIMITERS = (",", ";", "\t", "|")
# The ASCII unit separator, which prompts do not hold: a one-column file is never split.
_ONE_COLUMN = "\x1f"
_QUOTED = r'"(?:[^"]++|"")*+"'


def read_delimited(
    content: str, usual: str, text: str | None, header: HeaderRow, delimiter: str | None
) -> pd.DataFrame:
    """Return the table in CSV or TSV text. `usual` is the delimiter that its format implies."""
    if delimiter is not None and len(delimiter) != 1:
        raise Refusal(f"delimiter={delimiter!r} must be a single character, such as ';'.")
    chosen = delimiter or _delimiter(content, usual, text, header)
    rows = chosen == "\t" and _rows_with_stray_quotes(content)
    rows = rows or filled_rows(_rows(content, chosen, strict=True))
    table = table_of_rows(rows, text, header)
    _check_widths(rows, find_header(rows, text, header), chosen)
    if delimiter is None and chosen in ",;|":
        _check_spaces(table, content, text, chosen)
    return table


def read_lines(content: str, *, certain: bool) -> pd.DataFrame:
    """Return a prompt for each line. Unless `certain`, look out for a spreadsheet's marks."""
    rows = filled_rows(_split(content, None))
    if certain or not rows:
        return table_of_rows(rows, None, None)
    first = rows[0].cells[0]
    splits = [first.split(delimiter) for delimiter in _DELIMITERS if delimiter in first]
    if any(is_header(Row(1, cells), None) for cells in splits) or is_text_name(first, None):
        raise Refusal(
            f"The first line, {first!r:.60}, looks like a header. Pass format='csv' to read "
            "a table, or format='text' if that line is a prompt."
        )
    # A spreadsheet quotes each cell that holds a quote, and doubles the quotes inside.
    if re.fullmatch(rf'(?:(?:{_QUOTED}|[^"\n]*+)(?:\n|\Z))*+', content):
        if re.search(r'[^"\n]""|""[^"\n]', content):
            rows = filled_rows(_rows(content, _ONE_COLUMN, strict=True))
        elif any(re.search("[,;\t\n]", cell) for cell in re.findall(_QUOTED, content)):
            warn(
                "The quotes around some lines are kept. If a spreadsheet added them, pass "
                "format='tsv' and header=None. If they are yours, pass format='text'."
            )
    return table_of_rows(rows, None, None)


def has_tabbed_columns(content: str) -> bool:
    """Whether text is a table, as spreadsheets save one under the ending `.txt`."""
    rows = list(islice((row for row in _split(content, "\t") if row.filled), SEARCH_ROWS))
    top = find_header(rows, None, "auto")
    if top and top.filled > 1:
        return 2 * sum(len(row.cells) > 1 for row in rows) >= len(rows)
    return len(rows) > 1 and _is_rectangle(rows)


def _split(content: str, delimiter: str | None) -> Iterator[Row]:
    """Yield each line as a row, taking quotes as ordinary characters."""
    for at, line in enumerate(io.StringIO(content), start=1):
        line = line.removesuffix("\n")
        yield Row(at, line.split(delimiter) if delimiter else [line])


def _rows(content: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, strict=strict)
    # The csv module's process-wide limit on a field is below ours on a prompt.
    at, limit = 1, csv.field_size_limit(MAX_FILE_BYTES)
    try:
        for cells in reader:
            yield Row(at, cells)
            at = reader.line_num + 1
    except csv.Error as error:
        raise Refusal(
            f"Row {at} opens a quote that does not end with its cell. Put the whole cell in "
            'quotes and double the quotes inside it, as in """Stop,"" she said."'
        ) from error
    finally:
        csv.field_size_limit(limit)


def _rows_with_stray_quotes(content: str) -> list[Row]:
    """Return the lines of a TSV file if each is a whole row and its quotes enclose no cells."""
    cells = re.finditer(r'(?<![^\t\n])"[^\t\n]*', content)
    stray = next((cell[0] for cell in cells if not re.fullmatch(_QUOTED, cell[0])), None)
    below_title = dropwhile(lambda row: row.filled < 2, _split(content, "\t"))
    if stray and _is_rectangle(row for row in below_title if row.filled):
        warn(f"The quote that opens {stray!r:.40} does not close it, so all quotes are kept.")
        return filled_rows(_split(content, "\t"))
    if opening := re.search(r'(?<![^\t\n])"[^"\t\n]++\t[^"\n]*+\n', content):
        warn(f"{opening[0]!r:.40} is read as the start of a cell. If it is a row, quote its text.")
    return []


def _is_rectangle(rows: Iterable[Row]) -> bool:
    widths = {len(row.cells) if row.filled > 1 else 0 for row in rows}
    return len(widths) == 1 and 0 not in widths


def _delimiter(content: str, usual: str, text: str | None, header: HeaderRow) -> str:
    """Return the delimiter that splits the earliest header into the most names."""
    headers = {}
    for delimiter in (usual, *_DELIMITERS) if header else ():
        rows = (row for row in _rows(content, delimiter, strict=False) if row.filled)
        count = header if isinstance(header, int) else SEARCH_ROWS
        if top := find_header(list(islice(rows, count)), text, header):
            headers[delimiter] = top
    return min(
        (delimiter for delimiter, top in headers.items() if len(top.cells) > 1),
        key=lambda key: (headers[key].filled == 1, headers[key].at, -headers[key].filled),
        default=_ONE_COLUMN if headers else usual,
    )


def _check_widths(rows: list[Row], top: Row | None, delimiter: str) -> None:
    body = rows[rows.index(top) + 1 :] if top else rows
    shortest = min((len(row.cells) for row in body), default=0)
    named = max(at for at, cell in enumerate(top.cells, 1) if cell.strip()) if top else shortest
    # An empty last cell is harmless on every row, but on some it is a prompt's final comma.
    width = max(len(top.cells) if top else 0, shortest)
    for row in body:
        if len(row.cells) > width or "".join(row.cells[named:]).strip():
            raise Refusal(
                f"Row {row.at} has {len(row.cells)} cells, but the table has {named} columns. "
                f"Put quotes around a prompt that holds {delimiter!r}, or name every column."
            )


def _check_spaces(table: pd.DataFrame, content: str, text: str | None, delimiter: str) -> None:
    """Refuse a space after a delimiter if it may pad a prompt, or be part of one that was cut."""
    unnamed = not any(is_text_name(name, text) for name in table.columns)
    for (name, before), (_, column) in pairwise(table.items()):
        spaced = column[[cell.startswith(" ") and bool(cell.strip()) for cell in column]]
        most = 2 * len(spaced) > len(column)
        if most and column.name.startswith(" ") and is_text_name(column.name, text):
            raise Refusal(
                f"A space follows {delimiter!r} in the header and most rows, so it may or may not "
                f"start each prompt. Remove it, or pass delimiter={delimiter!r} to keep it."
            )
        if most or column.name.startswith(" ") or not (unnamed or is_text_name(name, text)):
            continue
        labels = set(column)
        for place, cell in spaced.items():
            whole = before[place] + delimiter + cell
            worded = number(cell) is None and number(before[place]) is None
            if worded and cell.strip() not in labels and whole in content:
                raise Refusal(
                    f"At {place}, {whole!r:.60} may be one prompt that {delimiter!r} cuts in two. "
                    "Put quotes around the whole prompt, and give the row a cell for each column."
                )
