"""Which Hub commit a model's weights came from. Transformers does not keep it."""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

# The revision that `load` was asked for, by model.
REQUESTED: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def commit_of(module: Any, repository: str | None) -> str | None:
    """The cached commit that was requested or, if none was, the only one that is cached."""
    import huggingface_hub as hub

    if not repository or Path(repository).exists():
        return None
    try:
        config = hub.try_to_load_from_cache(
            repository, "config.json", revision=REQUESTED.get(module)
        )
    except hub.errors.HFValidationError:  # a name that the Hub would not have
        return None
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    return snapshot.name if module in REQUESTED or len([*snapshot.parent.iterdir()]) == 1 else None
