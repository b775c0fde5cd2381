"""From records to a table, for JSON, JSON Lines, Parquet and Hugging Face datasets alike."""

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import pandas as pd

from pdsf_lens.errors import Refusal, warn

from ._checks import check_count, check_table, is_conversation, is_list_of
from ._columns import GROUP_NAMES, ID_NAME, PART_NAMES, is_text_name, plain

# Keys under which a record lists its members, who inherit its other fields.
_MEMBER_KEYS = ("variants", "prompts", "texts")
# Keys that show an object's lists to be columns, since nobody would call a group so.
_COLUMN_KEYS = {
    *(*_MEMBER_KEYS, *GROUP_NAMES, *PART_NAMES, "labels", "categories", "topic", "source"),
    *("answer", "answers", "completion", "output", "response", "target", "title", "notes"),
} - {"instruction"}


def table_of_records(items: Iterable[tuple[int, Any]], unit: str, text: str | None) -> pd.DataFrame:
    """Return a row for each numbered string, conversation or record, or for each of its members."""
    records, names = {}, set[str]()
    for at, item in items:
        for place, record in _members(f"{unit} {at}", item, text):
            records[place] = record
            names.update(record)
            check_table(len(records), len(records) * len(names))
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


def is_dataset(value: Any) -> bool:
    """Whether a value is from Hugging Face's `datasets`, which its owner has imported already."""
    kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return isinstance(value, tuple(getattr(sys.modules.get("datasets"), k, ()) for k in kinds))


def table_of_frame(frame: Any) -> pd.DataFrame:
    """Return the table in a DataFrame, without its index, or in a Hugging Face dataset."""
    if not isinstance(frame, pd.DataFrame) and not is_dataset(frame):
        raise TypeError(f"Expected a DataFrame or a Dataset, not {type(frame).__name__}.")
    if isinstance(frame, dict):
        raise TypeError(f"The dataset has the splits {list(frame)}. Pass one, as dataset[split].")
    if isinstance(frame, Sized):
        check_count(len(frame))
    if isinstance(frame, pd.DataFrame):
        return frame.rename(columns=str).set_axis([f"row {label!r}" for label in frame.index])
    return table_of_records(enumerate(frame.with_format(None)), "row", None)


def items_of_document(document: Any, text: str | None) -> list[Any]:
    """Return the strings, conversations or records in a parsed JSON document."""
    if isinstance(document, list):
        return [document] if is_conversation(document) else document
    if not isinstance(document, dict):
        raise Refusal(f"The JSON is just {document!r:.40}. Save a list of prompts.")
    if is_list_of(document.get("columns"), str) and is_list_of(document.get("data"), list):
        return pd.DataFrame(document["data"], None, document["columns"], object).to_dict("records")
    if text is None and _lists_are_groups(document):
        return [{"group": name, "prompts": prompts} for name, prompts in document.items()]
    # A system prompt or an instruction beside the list belongs to every prompt in it.
    shared = {k: v for k, v in document.items() if plain(k) in PART_NAMES and isinstance(v, str)}
    return [shared | _record(item, text) for item in _listed_items(document, text)]


def _lists_are_groups(document: dict[str, Any]) -> bool:
    """Whether an object maps each group to its prompts. Otherwise its lists may be columns."""
    lists = list(document.values())
    if len(lists) < 2 or not all(value == [] or is_list_of(value, str) for value in lists):
        return False
    if any(key in _COLUMN_KEYS or ID_NAME.fullmatch(key) for key in map(plain, document)):
        return False
    if len(set(map(len, lists))) > 1:
        return True
    if any(len(set(map(str, value))) < len(value) for value in lists):  # labels repeat
        return False
    if named := [key for key in document if is_text_name(key, None)]:
        warn(f"Each list is read as a group. If they are columns, pass text={named[0]!r}.")
    return True


def _listed_items(document: dict[str, Any], text: str | None) -> list[Any]:
    """Return the entries of an object: a single record, parallel columns, or a wrapped list."""
    named = [key for key in document if is_text_name(key, text)]
    lists = [key for key, value in document.items() if is_list_of(value, dict)]
    for key in named:
        if is_conversation(document[key]):
            return [document]
        if key not in lists and isinstance(document[key], (list, dict)):
            return _transposed(document, key)
    found = [key for key in lists if key in named or plain(key) in ("groups", *_MEMBER_KEYS)]
    if named and not lists:
        return [document]
    found = found or lists or [key for key, value in document.items() if is_list_of(value, str)]
    if len(found) != 1:
        raise Refusal(
            f"It is unclear which of the keys {found or list(document)!r:.200} holds the prompts. "
            "Put them in one list under the key 'prompts'."
        )
    return list(document[found[0]])


def _transposed(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the rows of parallel lists, or of the `{column: {row: value}}` that pandas writes."""
    check_count(count := len(prompts := document[key]))
    if isinstance(prompts, dict) and not all(row.isdigit() for row in prompts):
        raise Refusal(f"{key!r} is an object. Make it a list of prompts or of records.")
    columns = {name: cells for name, cells in document.items() if type(cells) is type(prompts)}
    for name, cells in columns.items():
        if len(cells) != count and plain(name) in (*GROUP_NAMES[:3], *PART_NAMES):
            raise Refusal(f"{name!r} has {len(cells)} values for {count} prompts. Give one each.")
    columns = {name: cells for name, cells in columns.items() if len(cells) == count}
    return list(pd.DataFrame(columns, dtype=object).to_dict("records"))


def _members(place: str, item: Any, text: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    record = _record(item, text)
    for key, value in record.items():
        listed = isinstance(value, list) and plain(key) in _MEMBER_KEYS
        listed |= key == "instances" and is_list_of(value, dict)
        if listed and not is_conversation(value):
            shared = {name: cell for name, cell in record.items() if name != key}
            for at, member in enumerate(value, start=1):
                if not isinstance(member, str) or member.strip():
                    yield f"{place}, entry {at}", shared | _record(member, text)
            return
    # A record of nothing but blank text is an empty row.
    if not all(isinstance(cell, str) and not cell.strip() for cell in record.values()):
        yield place, record


def _record(item: Any, text: str | None) -> dict[str, Any]:
    return item if isinstance(item, dict) else {text or "prompt": item}
