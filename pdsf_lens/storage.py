"""The saved format: one safetensors file, with everything that is not a tensor as JSON inside it.

Nothing is pickled, so opening a file runs no code. The header names the format's version and what
kind of object follows; the tensor `json` holds the UTF-8 document, which refers to the others,
and the tensor `checksum` covers them all.
"""

import csv
import errno
import glob
import hashlib
import json
import os
import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from pdsf_lens.errors import Refusal

FORMAT = 1
PathLike = str | os.PathLike[str]

_MONTH = (
    "jan|january|feb|february|mar|march|apr|april|may|jun|june|jul|july|aug|august|sep|sept|"
    "september|oct|october|nov|november|dec|december"
)
# A spreadsheet reads these as a formula or an error; or, as a whole, as a truth value, or as a
# number, a date or a time.
_NOT_TEXT = re.compile(
    r"[\t\r]|\s*(?:[-=+@'#＝＋－＠]|(?:true|false)\s*$)"
    rf"|(?=\D*\d)(?:[\W\d年月日]|(?<![a-z])(?:{_MONTH}|[ap]m?|[etz])(?![a-z]))*$",
    re.IGNORECASE,
)


def write_atomically(path: PathLike, content: bytes) -> Path:
    """Replace `path`, or the file that it links to, in one step that no crash can cut short."""
    path = Path(path).expanduser()
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if target.exists() and not target.is_file():
            raise OSError(errno.EISDIR, "It is a folder or a device")
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        # If the draft is gone, a save of the same file has just finished, and counts as the later.
        if not (isinstance(error, FileNotFoundError) and target.is_file()):
            raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            draft.unlink()
    for left in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):  # left by a save that was killed
            left.unlink()
    return path


def _checksum(tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """SHA-256 of each tensor's name, dtype, shape and bytes, in the order of their names."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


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


def _unpack(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return tensors[content]
    if tag == "dict":
        return {key: _unpack(item, tensors) for key, item in content}
    columns = _unpack(content, tensors).items()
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
    tensors["checksum"] = _checksum(tensors)
    header = {"pdsf_lens_format": str(FORMAT), "kind": kind}
    return write_atomically(path, safetensors.torch.save(tensors, header))


def load(path: PathLike, kinds: Collection[str]) -> tuple[str, dict[str, Any]]:
    """The kind and content of a saved file, which must be of one of the given kinds."""
    path = Path(path).expanduser()
    path.open("rb").close()  # for the system's own word on a missing or unreadable file
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            kind, names = _checked_kind(path, file.metadata() or {}, kinds), file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}  # and not mapped
        noted = tensors.pop("checksum", None)
        if "json" not in tensors or not (noted is None or torch.equal(noted, _checksum(tensors))):
            raise _damaged(path, "its checksum does not match")
        return kind, _unpack(json.loads(tensors["json"].numpy().tobytes()), tensors)
    except (safetensors.SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, how: object) -> Refusal:
    return Refusal(
        f"{path} is truncated, damaged or not a pdsf_lens file ({how}). Copy or save it again."
    )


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
