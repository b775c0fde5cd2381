"""JSON and JSON Lines: finding the list of prompts, and flattening it into a table."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pdsf_lens.errors import Refusal

from ._checks import MAX_PROMPTS, check_cells, check_count
from ._table import Table, is_text_name, plain

# Keys under which a group lists its members, who inherit its other fields.
_MEMBER_KEYS = ("variants", "prompts", "texts")

Entry = tuple[str, Any]


def parse(content: str, *, line: int | None = None) -> Any:
    """Return the value in a JSON document, or in one numbered line of JSON Lines."""
    try:
        return json.loads(content, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        remedy = "Correct it there. JSON allows no comments, single quotes or trailing commas."
        if line is not None:
            remedy = "Put one JSON value, and nothing else, on each line. Name a document .json."
        elif error.msg == "Extra data":
            remedy = "If it has one value per line, name the file .jsonl."
        raise Refusal(
            f"Line {line or error.lineno}, column {error.colno} is not valid JSON "
            f"({error.msg}). {remedy}"
        ) from error
    except RecursionError as error:
        raise Refusal("The JSON is nested too deeply. Save a flat list of prompts.") from error


def table_of_document(document: Any, text: str | None) -> Table:
    """Return the prompts of a parsed JSON document as a table."""
    items = _items(document, text) if isinstance(document, dict) else document
    if not isinstance(items, list):
        raise TypeError(f"The JSON is just {document!r:.40}. Save a list of prompts.")
    return _table(((f"item {number}", item) for number, item in enumerate(items, start=1)), text)


def table_of_lines(lines: Iterable[tuple[int, str]], text: str | None) -> Table:
    """Return the prompts of numbered JSON Lines as a table."""
    return _table(((f"line {number}", parse(line, line=number)) for number, line in lines), text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise Refusal(f"An object has the key {key!r} more than once. Remove or rename one.")
    return fields


def _items(document: dict[str, Any], text: str | None) -> list[Any]:
    """Return the entries of a top-level object: a single record, columns, or a wrapped list."""
    named = [key for key in document if is_text_name(key, text)]
    lists = [key for key, value in document.items() if _is_list_of(value, dict)]
    for key in named:
        value = document[key]
        if key in lists and _is_messages(value):
            return [document]
        if key not in lists and isinstance(value, (list, dict)):
            return _records_of_columns(document, key)
    found = [key for key in lists if key in named or plain(key) in ("groups", *_MEMBER_KEYS)]
    found = found or lists
    if named and not found:
        return [document]
    found = found or [key for key, value in document.items() if _is_list_of(value, str)]
    if len(found) != 1:
        raise Refusal(
            f"It is unclear which of the keys {found or list(document)!r:.200} holds the prompts. "
            "Put them in one list under the key 'prompts'."
        )
    return list(document[found[0]])


def _records_of_columns(document: dict[str, Any], key: str) -> list[Any]:
    """Transpose parallel lists, or the `{column: {row: value}}` that pandas writes."""
    prompts = document[key]
    check_count(len(prompts))
    if isinstance(prompts, dict) and not all(row.isdigit() for row in prompts):
        raise Refusal(f"{key!r} is an object. Make it a list of prompts or of records.")
    columns = {name: cells for name, cells in document.items() if type(cells) is type(prompts)}
    for name, cells in columns.items():
        if len(cells) != len(prompts) and plain(name).startswith("group"):
            raise Refusal(
                f"{name!r} has {len(cells)} values for {len(prompts)} prompts. Give one per prompt."
            )
    columns = {name: cells for name, cells in columns.items() if len(cells) == len(prompts)}
    if isinstance(prompts, dict):
        return [{name: cells.get(row) for name, cells in columns.items()} for row in prompts]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _table(entries: Iterable[Entry], text: str | None) -> Table:
    places, records = [], []
    names: dict[str, None] = {}
    for place, record in _flattened(entries, text):
        places.append(place)
        records.append(record)
        names.update(dict.fromkeys(record))
        check_cells(len(names) * len(records))
        if len(records) > MAX_PROMPTS:
            check_count(len(records))
    return Table(list(names), [[record.get(name) for record in records] for name in names], places)


def _flattened(entries: Iterable[Entry], text: str | None) -> Iterator[Entry]:
    for place, item in entries:
        record = _record(item, text)
        key = next((key for key in record if _is_members(key, record[key])), None)
        if key is None:
            yield place, record
            continue
        shared = {name: value for name, value in record.items() if name != key}
        for number, member in enumerate(record[key], start=1):
            yield f"{place}, entry {number}", shared | _record(member, text)


def _record(item: Any, text: str | None) -> dict[str, Any]:
    return item if isinstance(item, dict) else {text or "prompt": item}


def _is_members(key: str, value: Any) -> bool:
    return isinstance(value, list) and plain(key) in _MEMBER_KEYS and not _is_messages(value)


def _is_messages(value: Any) -> bool:
    return _is_list_of(value, dict) and {"role", "content"} <= value[0].keys()


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)
