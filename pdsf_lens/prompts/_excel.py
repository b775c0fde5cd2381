"""xlsx workbooks: choosing the sheet, and taking only cells whose text is certain."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pdsf_lens.errors import Refusal

from ._checks import check_size
from ._grid import HeaderRow, Row, filled_rows, find_header, table_of_rows
from ._table import Table, Unreadable

# Both XML parsers that openpyxl may use raise a kind of SyntaxError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError)
_FORMULA = Unreadable(
    "is a formula with no saved result. Open and save the workbook in a spreadsheet, or store "
    "the cell as text."
)


def read_workbook(path: Path, *, text: str | None, header: HeaderRow, sheet: str | None) -> Table:
    """Return the table on the named sheet, or on the only visible sheet that holds prompts."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(part.file_size for part in archive.infolist()), "The unpacked workbook")
        sheets = _sheets(path, sheet)
    except _DAMAGE as error:
        raise Refusal(
            f"This is not a readable xlsx workbook ({error}). "
            "Save it again as .xlsx, with no password."
        ) from error
    filled = {name: rows for name, rows in sheets.items() if rows}
    found = {name: rows for name, rows in filled.items() if find_header(rows, text, header)}
    found = found or filled
    if len(found) > 1:
        raise Refusal(
            f"The prompts could be on any of the sheets {list(found)}. Choose one with sheet=, "
            "or save it as a file of its own."
        )
    return table_of_rows(next(iter(found.values()), []), text, header)


def _sheets(path: Path, sheet: str | None) -> dict[str, list[Row]]:
    # Imported here so that only users of workbooks wait for it.
    from openpyxl import load_workbook

    with (
        path.open("rb") as file,
        closing(load_workbook(file, read_only=True, data_only=True)) as results,
        closing(load_workbook(file, read_only=True)) as formulas,
    ):
        names = [page.title for page in results.worksheets]
        if sheet is not None and sheet not in names:
            raise Refusal(f"There is no sheet {sheet!r}. Use one of {names}.")
        visible = [name for name in names if results[name].sheet_state == "visible"]
        chosen = visible if sheet is None else [sheet]
        return {name: filled_rows(_rows(results[name], formulas[name])) for name in chosen}


def _rows(results: Any, formulas: Any) -> Iterator[Row]:
    # Some programs record too small a size for the sheet, which would hide its last rows.
    results.reset_dimensions()
    formulas.reset_dimensions()
    for number, pair in enumerate(zip(results.rows, formulas.rows, strict=True), start=1):
        yield Row(number, [_text(*cell) for cell in zip(*pair, strict=True)])


def _text(cell: Any, source: Any) -> str | Unreadable | None:
    value = cell.value
    if value is None:
        return _FORMULA if source.data_type == "f" and cell.data_type != "str" else None
    if cell.data_type == "e":
        return Unreadable(f"holds the error {value}. Correct it, or store the cell as text.")
    if isinstance(value, str):
        # Excel writes a carriage return as _x000D_.
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, (int, float)) and cell.number_format in ("General", "@"):
        return str(value)
    if isinstance(value, int) and set(cell.number_format) == {"0"}:
        return f"{value:0{len(cell.number_format)}}"
    return Unreadable(
        f"is a date or a formatted number ({value}), so its text is not stored. "
        "Format the column as Text and type it again."
    )
