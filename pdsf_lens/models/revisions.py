"""Where a model's weights came from. Transformers does not keep it, so `load` notes it here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

lazy import huggingface_hub as hub

from pdsf_lens.models.weights import Fingerprint


@dataclass(frozen=True)
class Origin:
    """The Hub commit or the checkpoint, any adapter, and the weights as they were loaded."""

    revision: str | None
    adapter: str | None
    weights: Fingerprint


ORIGINS: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()


def commit_of(repository: str | None, revision: str | None) -> str | None:
    """The commit that this revision of a repository means in the cache; None for a folder."""
    if not repository or Path(repository).exists():
        return None
    config = hub.try_to_load_from_cache(repository, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else None
