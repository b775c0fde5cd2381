"""From a path to a table: the format, the size limit, and decoding."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from pdsf_lens.errors import Refusal

from . import _json
from ._checks import MAX_FILE_BYTES, check_size
from ._delimited import DELIMITERS, read_delimited
from ._excel import read_workbook
from ._grid import HeaderRow, Row, filled_rows
from ._table import GroupColumn, Table, is_plain_header, select

Format = Literal["text", "csv", "tsv", "xlsx", "json", "jsonl"]

_SUFFIXES: dict[str, Format] = {
    ".txt": "text",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "xlsx",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_SAVED_KEYS = {"texts", "groups", "factors", "name", "messages"}
_SAVE_AS_UTF8 = "Save it again as UTF-8 (in Excel, 'CSV UTF-8')."


def read_fields(
    path: Path,
    *,
    text: str | None,
    group: GroupColumn,
    factors: Sequence[str] | None,
    format: Format | None,
    header: HeaderRow,
    delimiter: str | None,
    sheet: str | None,
) -> dict[str, Any]:
    """Return a file's prompts in the form of `PromptSet.to_dict`."""
    check_size(path.stat().st_size, "The file")
    kind = _format(path, format)
    _check_options(kind, text=text, header=header, delimiter=delimiter, sheet=sheet)
    if kind == "xlsx":
        table = read_workbook(path, text=text, header=header, sheet=sheet)
    elif kind == "text":
        table = _table_of_text(_content(path), certain=format is not None)
    elif kind == "jsonl":
        table = _json.table_of_lines(_lines(_content(path)), text)
    elif kind == "json":
        document = _json.parse(_content(path))
        if isinstance(document, dict) and {"texts", "factors"} <= document.keys() <= _SAVED_KEYS:
            if (text, group, factors) != (None, None, None):
                raise Refusal("This is a saved set, with no columns. Pass only its path.")
            return document
        table = _json.table_of_document(document, text)
    else:
        usual = "," if kind == "csv" else "\t"
        table = read_delimited(_content(path), usual, text=text, header=header, delimiter=delimiter)
    return select(table, text=text, group=group, factors=factors) | {"name": path.stem}


def _format(path: Path, format: Format | None) -> Format:
    formats = list(dict.fromkeys(_SUFFIXES.values()))
    if path.is_dir():
        raise Refusal("This is a folder. Give the path of a prompt file.")
    if format is not None and format not in formats:
        raise Refusal(f"There is no format {format!r}. Use one of {formats}.")
    if format is None and path.suffix.lower() not in _SUFFIXES:
        raise Refusal(
            f"The file's ending does not name a supported format. Save it as one of "
            f"{', '.join(_SUFFIXES)}, or set format= to one of {formats}."
        )
    return format or _SUFFIXES[path.suffix.lower()]


def _check_options(
    kind: Format, *, text: str | None, header: HeaderRow, delimiter: str | None, sheet: str | None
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
    for option, wrong in misplaced.items():
        if wrong:
            raise Refusal(f"{option}= does not apply to {kind} files. Drop it, or set format=.")


def _content(path: Path) -> str:
    """Return the file's text, with no byte-order mark and every line ending as a newline."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except UnicodeDecodeError as error:
        raise Refusal(f"The file is not UTF-8 text. {_SAVE_AS_UTF8}") from error
    # A pipe has no size until it is read.
    check_size(len(content), "The file")
    if "\0" in content:
        raise Refusal(f"The file holds NUL characters, as UTF-16 does. {_SAVE_AS_UTF8}")
    if content.startswith("```") and content.rstrip().endswith("\n```"):
        raise Refusal("The file is wrapped in a Markdown code fence. Remove both ``` lines.")
    return content


def _lines(content: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(io.StringIO(content), start=1):
        if line.strip():
            yield number, line.removesuffix("\n")


def _table_of_text(content: str, *, certain: bool) -> Table:
    rows = filled_rows(Row(number, [line]) for number, line in _lines(content))
    lines = [row.cells[0] for row in rows]
    splits = (line.split(delimiter) for line in lines[:1] for delimiter in DELIMITERS)
    if not certain and any(is_plain_header(cells, None) for cells in splits):
        raise Refusal(
            f"The first line, {lines[0]!r:.60}, looks like a header. Name the file .csv to read "
            "it as a table, or pass format='text' if that line is a prompt."
        )
    return Table(["prompt"], [lines], [f"line {row.number}" for row in rows])
