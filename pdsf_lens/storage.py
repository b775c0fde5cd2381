"""The saved format: one safetensors file, with everything that is not a tensor as JSON inside it.

Nothing is pickled, so opening a file runs no code. The header names the format's version and what
kind of object follows; the tensor `json` holds the UTF-8 document, which refers to the others.
"""

import csv
import json
import os
import re
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from pdsf_lens.errors import Refusal

FORMAT = 1
PathLike = str | os.PathLike[str]

# A spreadsheet reads these as a formula, a number, a date, an error or a truth value.
_NOT_TEXT = re.compile(
    r"""\s*(?:[-=+@'#(.,%$€£¥＝＋－＠\d]|(?:true|false|[a-z]{3,9}\W*\d[\d\W]*)\s*$)|[\t\r]""", re.I
)


def write_atomically(path: PathLike, content: bytes) -> Path:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    path = Path(path)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if draft.exists():
            draft.unlink()
    return path


def _pack(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, pd.DataFrame):
        columns = {name: [str(c.dtype), _column(c)] for name, c in value.items()}
        return {"frame": _pack(columns, tensors)}
    if isinstance(value, Mapping):
        return {"dict": [[key, _pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_pack(item, tensors) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _column(column: pd.Series) -> Any:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return torch.from_numpy(column.to_numpy(copy=True))
    return [None if pd.isna(cell) else cell for cell in column.tolist()]


def _unpack(value: Any, file: Any) -> Any:
    if isinstance(value, list):
        return [_unpack(item, file) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return file.get_tensor(content).clone()  # so that nothing stays mapped to the file
    if tag == "dict":
        return {key: _unpack(item, file) for key, item in content}
    columns = _unpack(content, file).items()
    return pd.DataFrame(
        {
            name: pd.Series(
                cells.numpy() if isinstance(cells, torch.Tensor) else cells, dtype=dtype
            )
            for name, (dtype, cells) in columns
        }
    )


def save(path: PathLike, kind: str, content: Mapping[str, Any]) -> Path:
    """Save nested dicts and lists of tensors, frames and plain values."""
    tensors: dict[str, torch.Tensor] = {}
    document = bytearray(json.dumps(_pack(content, tensors)).encode())
    tensors["json"] = torch.frombuffer(document, dtype=torch.uint8)
    header = {"pdsf_lens_format": str(FORMAT), "kind": kind}
    return write_atomically(path, safetensors.torch.save(tensors, header))


def load(path: PathLike, kinds: Collection[str]) -> tuple[str, dict[str, Any]]:
    """The kind and content of a saved file, which must be of one of the given kinds."""
    Path(path).open("rb").close()  # for the system's own word on a missing or unreadable file
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            kind = _checked_kind(path, file.metadata() or {}, kinds)
            return kind, _unpack(json.loads(file.get_tensor("json").numpy().tobytes()), file)
    except (safetensors.SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise Refusal(
            f"{path} is truncated, damaged or not a pdsf_lens file ({error}). "
            "Copy or save it again."
        ) from error


def _checked_kind(path: PathLike, header: Mapping[str, str], kinds: Collection[str]) -> str:
    version, kind = header.get("pdsf_lens_format", ""), header.get("kind")
    if not version.isdecimal() or kind is None:
        raise Refusal(f"{path} is a safetensors file, but pdsf_lens did not save it.")
    if int(version) > FORMAT:
        raise Refusal(
            f"{path} has format {version}, and this pdsf_lens reads up to format {FORMAT}. "
            "Upgrade pdsf_lens."
        )
    if kind not in kinds:
        raise Refusal(f"{path} holds a {kind}. Open it with pdsf_lens.{kind}.load(path).")
    return kind


def export_csv(frame: pd.DataFrame, path: PathLike) -> Path:
    """Write a CSV in which text that a spreadsheet would convert or run starts with `'`."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _NOT_TEXT.match(cell) else cell

    texts = {name: c.map(as_text) for name, c in frame.items() if c.dtype.kind == "O"}
    table = frame.assign(**texts).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
    return write_atomically(path, table.encode("utf-8-sig"))
