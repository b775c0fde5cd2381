"""Finding a model's weights and loading them, with one line for each way that this fails."""

import errno
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub

from pdsf_lens.errors import Refusal
from pdsf_lens.models.loading import base_of, hub_access, load, name_and_revision

ADAPTER = "adapter_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelError(Refusal):
    """A model cannot be found or loaded."""


@dataclass(frozen=True)
class ModelSource:
    """A model as the user named it, where it is, its Hub commit if it has one, and any adapter."""

    name: str
    location: str
    commit: str | None = None
    adapter: ModelSource | None = None

    def fingerprint(self) -> str:
        """What changes when the weights do: the commit, or a hash of the folder's files."""
        adapter = "" if self.adapter is None else self.adapter.fingerprint()
        if self.commit is not None:
            return self.commit + adapter
        digest = hashlib.sha256(adapter.encode())
        try:
            for path in sorted(Path(self.location).glob("[!.]*")):
                if path.is_file():
                    with path.open("rb") as file:
                        content = hashlib.file_digest(file, "sha256").digest()
                    digest.update(path.name.encode() + content)
        except OSError as error:
            raise _model_error(self.name, error) from error
        return digest.hexdigest()

    def load(self, options: Mapping[str, Any]) -> Any:
        """The model at this very commit. `options` are those of `pdsf_lens.load`."""
        pinned: dict[str, Any] = {} if self.commit is None else {"revision": self.commit}
        if self.adapter is not None:
            pinned["adapter"] = "@".join(filter(None, [self.adapter.location, self.adapter.commit]))
        try:
            return load(self.location, **{**options, **pinned})
        except Exception as error:  # four libraries load it, each with errors of its own
            raise _model_error(self.name, error) from error


def locate(name: str, options: Mapping[str, Any]) -> ModelSource:
    """Find a model, and any adapter, without fetching weights. `options` are those of `load`."""
    with hub_access(options.get("token"), options.get("local_files_only", False)):
        adapter = options.get("adapter")
        if adapter is None and (base := base_of(*name_and_revision(name))) is not None:
            return replace(_find(base, "config.json"), name=name, adapter=_find(name, ADAPTER))
        found = None if adapter is None else _find(adapter, ADAPTER)
        return replace(_find(name, "config.json"), adapter=found)


def _find(name: str, file: str) -> ModelSource:
    """A folder, or `NAME` or `NAME@REVISION` on the Hub, that has this file."""
    if ((folder := Path(name).expanduser()) / file).is_file():
        return ModelSource(name, str(folder))
    repository, _, revision = name.partition("@")
    if not _HUB_NAME.fullmatch(repository):
        raise ModelError(f"Cannot load {name}: it is no Hub name, nor a folder with a {file}.")
    try:
        config = huggingface_hub.hf_hub_download(repository, file, revision=revision or None)
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        raise _model_error(name, error) from error
    return ModelSource(name, repository, Path(config).parent.name)


def one_line(error: BaseException) -> str:
    """The error's message without line breaks; its class, if it has no message."""
    return " ".join(str(error).split()) or type(error).__name__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _model_error(name: str, error: Exception) -> ModelError:
    known: dict[type[Exception], str] = {
        hub.GatedRepoError: "it is gated. Accept its licence on the Hub, then run `hf auth login`.",
        hub.RevisionNotFoundError: "the Hub has no such revision of it.",
        hub.RepositoryNotFoundError: "it is neither a folder with a config.json nor a model on "
        "the Hub. Give its full name there, and run `hf auth login` if it is private.",
        hub.LocalEntryNotFoundError: "it is not in the cache, and the Hub cannot be reached. "
        "Check the name and the network, or give a folder that holds the model.",
    }
    causes = list(_causes(error))
    reasons = [reason for kind, reason in known.items() if any(isinstance(c, kind) for c in causes)]
    if any(isinstance(c, OSError) and c.errno in (errno.ENOSPC, errno.EDQUOT) for c in causes):
        reasons.insert(0, "the disk is full. Free some space, or set HF_HOME to another disk.")
    return ModelError(f"Cannot load {name}: {reasons[0] if reasons else one_line(error)[:300]}")
