"""Work on many layers, a few at a time.

LAPACK barely uses a second core on matrices of a few hundred rows, so on a CPU small problems run
faster with a layer per core than with all cores per layer.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from jaxtyping import Float
from torch import Tensor

# Numbers in one chunk of layers: on a CPU what stays in the processor's cache, else 1 GB.
CHUNK = {"cpu": 3 * 2**17, "accelerator": 2**27}
# With more prompts than this, one layer keeps every core busy.
SMALL = 512
# Past this, threads mostly wait for Python's interpreter lock.
MAX_THREADS = 8


def over_chunks[T](
    work: Callable[[Sequence[int]], T], blocks: Sequence[int], states: Float[Tensor, "layer n d"]
) -> Iterator[T]:
    """Run `work` on the blocks, in as many chunks as keep each one's states small."""
    (_, n, d), threads = states.shape, torch.get_num_threads()
    size = max(1, CHUNK["cpu" if states.is_cpu else "accelerator"] // (n * d))
    chunks = [blocks[i : i + size] for i in range(0, len(blocks), size)]
    workers = min(threads, len(chunks), MAX_THREADS) if states.is_cpu and n <= SMALL else 1
    if workers < 2:
        yield from map(work, chunks)
        return
    share = (threads // workers,)
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=share) as pool:
            yield from pool.map(work, chunks)
    finally:
        torch.set_num_threads(threads)  # the workers also changed the default for new threads
