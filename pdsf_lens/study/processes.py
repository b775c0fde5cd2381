"""The processes that `torchrun` or `accelerate launch` started, or this one alone.

They share a key-value store and no tensors, so a slow process never makes another time out.
"""

import json
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# The first process to finish waits for the last, whose model may be far larger.
PATIENCE = timedelta(days=14)


class Processes:
    """Hands out numbered jobs, each to one process, and pools what they report."""

    def __init__(self) -> None:
        self.rank, self.size = 0, int(os.environ.get("WORLD_SIZE", 1))
        if self.size > 1:
            store, self.rank, _ = next(dist.rendezvous("env://"))
            store.set_timeout(PATIENCE)
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self._store = dist.PrefixStore(f"pdsf-lens/{attempt}", store)

    def own_gpu(self) -> str | None:
        """Make this process's GPU the current one, and name it. None if alone or with no GPU."""
        if self.size == 1 or not torch.cuda.is_available():
            return None
        index = int(os.environ.get("LOCAL_RANK", self.rank)) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return f"cuda:{index}"

    def take(self, jobs: int) -> Iterator[int]:
        """The next job that nobody has taken, until there is none."""
        if self.size == 1:
            yield from range(jobs)
            return
        while (job := self._store.add("taken", 1) - 1) < jobs:
            yield job

    def pool(self, reports: list[Any]) -> list[Any]:
        """Every process's reports, which JSON must be able to hold, once all have given theirs."""
        if self.size == 1:
            return reports
        self._store.set(f"reports/{self.rank}", json.dumps(reports))
        given = (self._store.get(f"reports/{rank}") for rank in range(self.size))
        return [report for listed in given for report in json.loads(listed)]

    def part(self) -> None:
        """Wait for the first process, since a launcher stops them all when one exits with an error.

        That one may also hold the store, so it leaves last.
        """
        if self.size == 1:
            return
        if self.rank == 0:
            self._store.set("finished", "")
            self._store.wait([f"left/{rank}" for rank in range(1, self.size)])
        else:
            self._store.wait(["finished"])
            self._store.set(f"left/{self.rank}", "")
