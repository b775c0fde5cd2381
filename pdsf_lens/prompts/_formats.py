"""From a file to a table: the format, the size limit, and a short reader for each format.

The libraries for single formats are imported where they are used, so that nobody else waits.
"""

import codecs
import io
import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import pandas as pd
lazy from bs4 import UnicodeDammit
lazy from openpyxl import load_workbook
lazy from pyarrow import ArrowInvalid, parquet

from pdsf_lens.errors import Refusal

from ._checks import MAX_FILE_BYTES, check_size, check_table
from ._columns import Unreadable
from ._delimited import has_tabbed_columns, read_delimited, read_lines
from ._grid import HeaderRow, Row, filled_rows, named_row, table_of_rows
from ._records import items_of_document, table_of_records

Format = Literal["text", "csv", "tsv", "xlsx", "json", "jsonl", "parquet"]

_FORMATS = list(get_args(Format))
_SUFFIXES = {".txt": "text", ".ndjson": "jsonl"} | {f".{name}": name for name in _FORMATS[1:]}
_SAVED_KEYS = {"texts", "groups", "factors", "name", "messages"}
# A byte-order mark comes before these.
_ENCODINGS = ["utf-8", "windows-1252"]


def read_file(
    path: Path,
    format: Format | None,
    text: str | None,
    header: HeaderRow,
    delimiter: str | None,
    sheet: str | None,
) -> pd.DataFrame | dict[str, Any]:
    """Return the table in a file, or the fields of a saved set."""
    check_size(path.stat().st_size, "The file")
    if path.is_dir():
        raise Refusal("This is a folder. Give the path of a prompt file.")
    if (kind := format or _SUFFIXES.get(path.suffix.lower())) not in _FORMATS:
        raise Refusal(
            f"The format {format or path.suffix!r} is not supported. Save it as one of "
            f"{', '.join(_SUFFIXES)}. If it is one already, set format= to one of {_FORMATS}."
        )
    content = "" if kind in ("xlsx", "parquet") else _content(path)
    if kind == "text" and format is None and has_tabbed_columns(content):
        kind = "tsv"
    _check_options(str(kind), text, header, delimiter, sheet)
    match kind:
        case "text":
            return read_lines(content, certain=format is not None)
        case "json":
            return _read_json(content, text)
        case "jsonl":
            return _read_json_lines(content, text)
        case "parquet":
            return _read_parquet(path, text)
        case "xlsx":
            return _read_workbook(path, text, header, sheet)
    return read_delimited(content, "," if kind == "csv" else "\t", text, header, delimiter)


def _check_options(
    kind: str, text: str | None, header: HeaderRow, delimiter: str | None, sheet: str | None
) -> None:
    if header not in ("auto", None) and (type(header) is not int or header < 1):
        raise Refusal(f"header={header!r} must be a row number from 1, 'auto' or None.")
    if text is not None and not isinstance(text, str):
        raise Refusal(f"text= takes a column name as a string, not {text!r}.")
    misplaced = {
        "text": text is not None and kind == "text",
        "header": header != "auto" and kind not in ("csv", "tsv", "xlsx"),
        "delimiter": delimiter is not None and kind not in ("csv", "tsv"),
        "sheet": sheet is not None and kind != "xlsx",
    }
    if wrong := [option for option in misplaced if misplaced[option]]:
        raise Refusal(f"{wrong[0]}= does not apply to {kind} files. Drop it, or set format=.")


def _content(path: Path) -> str:
    """Return the file's text, with no byte-order mark and every line ending as a newline."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    check_size(len(data), "The file")  # a pipe has no size until it is read
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""
    decoded = UnicodeDammit(data, user_encodings=_ENCODINGS)
    content, mark = decoded.unicode_markup or "", decoded.detector.sniffed_encoding
    exact = decoded.original_encoding in ([mark] if mark else _ENCODINGS)
    if not exact or decoded.contains_replacement_characters or "\0" in content:
        raise Refusal(
            "The file is not text in UTF-8, Windows-1252 or UTF-16 with a byte-order mark. "
            "Save it again as UTF-8 (in Excel, 'CSV UTF-8')."
        )
    content = content.replace("\r\n", "\n").replace("\r", "\n")
    if content.startswith("```") and content.rstrip().endswith("\n```"):
        raise Refusal("The file is wrapped in a Markdown code fence. Remove both ``` lines.")
    return content


def _read_json(content: str, text: str | None) -> pd.DataFrame | dict[str, Any]:
    document = _parsed(content)
    if isinstance(document, dict) and {"texts", "factors"} <= document.keys() <= _SAVED_KEYS:
        return document
    return table_of_records(enumerate(items_of_document(document, text), start=1), "item", text)


def _read_json_lines(content: str, text: str | None) -> pd.DataFrame:
    lines = enumerate(io.StringIO(content), start=1)
    items = ((at, _parsed(line, at)) for at, line in lines if line.strip())
    return table_of_records(items, "line", text)


def _parsed(content: str, line: int | None = None) -> Any:
    """Return the value in a JSON document, or in one numbered line of JSON Lines."""
    try:
        return json.loads(content, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        remedy = "Correct it there. JSON allows no comments, single quotes or trailing commas."
        if line is not None:
            remedy = "Put one JSON value, and nothing else, on each line. Name a document .json."
        elif error.msg == "Extra data":
            remedy = "If it has one value per line, name the file .jsonl."
        where = f"Line {line or error.lineno}, column {error.colno}"
        raise Refusal(f"{where} is not valid JSON ({error.msg}). {remedy}") from error
    except RecursionError as error:
        raise Refusal("The JSON is nested too deeply. Save a flat list of prompts.") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise Refusal(f"An object has the key {key!r} more than once. Remove or rename one.")
    return fields


def _read_parquet(path: Path, text: str | None) -> pd.DataFrame:
    try:
        about = parquet.read_metadata(path)
        check_table(about.num_rows, about.num_rows * about.num_columns)
        sizes = (about.row_group(at).total_byte_size for at in range(about.num_row_groups))
        check_size(sum(sizes), "The unpacked table")
        records = parquet.read_table(path, partitioning=None).to_pylist()
    except (ArrowInvalid, OSError) as error:
        raise Refusal(f"This is not a readable Parquet file ({error}). Save it again.") from error
    return table_of_records(enumerate(records, start=1), "row", text)


def _read_workbook(
    path: Path, text: str | None, header: HeaderRow, sheet: str | None
) -> pd.DataFrame:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(part.file_size for part in archive.infolist()), "The unpacked workbook")
        sheets = {name: rows for name, rows in _sheets(path, sheet) if rows}
    # Both XML parsers that openpyxl may use raise a kind of SyntaxError.
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError) as error:
        raise Refusal(
            f"This is not a readable xlsx workbook ({error}). Save it again, with no password."
        ) from error
    found = [name for name, rows in sheets.items() if named_row(rows, text)] or list(sheets)
    if len(found) > 1:
        raise Refusal(f"The prompts could be on any of the sheets {found}. Choose one with sheet=.")
    return table_of_rows(sheets[found[0]] if found else [], text, header)


def _sheets(path: Path, sheet: str | None) -> Iterator[tuple[str, list[Row]]]:
    """Yield the rows of the named sheet, or of every visible one."""
    file = io.BytesIO(path.read_bytes())
    results, formulas = (load_workbook(file, read_only=True, data_only=d) for d in (True, False))
    if sheet not in (None, *results.sheetnames):
        raise Refusal(f"There is no sheet {sheet!r}. Use one of {results.sheetnames}.")
    for page, source in zip(results.worksheets, formulas.worksheets, strict=True):
        if page.title == sheet or (sheet is None and page.sheet_state == "visible"):
            # Some programs record too small a size for the sheet, which would hide its last rows.
            page.reset_dimensions()
            source.reset_dimensions()
            pairs = enumerate(zip(page.rows, source.rows, strict=True), start=1)
            rows = (Row(at, list(map(_shown, *pair, strict=False))) for at, pair in pairs)
            yield page.title, filled_rows(rows)


def _shown(cell: Any, source: Any) -> str:
    """Return the text that a workbook's cell shows, where that is certain."""
    value = cell.value
    if value is None and source.data_type == "f" and cell.data_type != "str":
        return Unreadable("is a formula with no saved result. Save it from a spreadsheet.")
    if cell.data_type == "e":
        return Unreadable(f"holds the error {value}. Correct it, or store the cell as text.")
    if value is None or isinstance(value, str):
        # Excel writes a carriage return as _x000D_.
        return (value or "").replace("_x000D_", "\r").replace("\r\n", "\n")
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
