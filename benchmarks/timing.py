"""Time, peak memory and profile of one call."""

import ctypes
import gc
import re
import sys
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

# The operators that multiply or factorise matrices. Attention is listed apart from them.
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "_linear_pointwise", "_linalg_eigh"}
KERNELS = {
    "attention": "fmha|flash",
    "matrix products": "gemm|gemv|nvjet|splitK",
    "factorisations": "sytrd|syev|stedc|laed|steqr|orm|larf|geqr",
    "other kernels": "",
}


@dataclass
class Timing:
    """Seconds of the first call and of the best later one, and the first call's peak megabytes."""

    first: float
    warm: float
    peak: float
    result: Any
    call: Any


def _seconds(call):
    start = time.perf_counter()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def _with_peak(call):
    """The growth of GPU memory if a GPU is in use, and otherwise of resident memory."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return *_seconds(call), torch.cuda.max_memory_allocated() - before
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # so that earlier calls' freed memory is not reused unseen
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample():
        while not done.wait(0.02):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        return *_seconds(call), max(samples) - samples[0]
    finally:
        done.set()


def measure(call, *, repeats=1, scale=1):
    """Short calls are repeated up to four more times. `scale` extrapolates from a sample."""
    first, result, peak = _with_peak(call)
    later = [_seconds(call)[0] for _ in range(repeats + 4 * (first < 2 and repeats > 0))]
    return Timing(first * scale, min(later, default=first) * scale, peak / 2**20, result, call)


def shares(timing):
    """The costliest operators' shares of a later call, in its busiest thread or on the GPU.

    The profiler slows Python but not the operators, so the whole is the time taken without it.
    """
    spent = (_kernels if torch.cuda.is_initialized() else _operators)(timing.call)
    return {name: seconds / timing.warm for name, seconds in spent.most_common(4)}


def _operators(call):
    with profile(experimental_config=_ExperimentalConfig(profile_all_threads=True)) as profiled:
        _seconds(call)
    threads = defaultdict(Counter)
    for event in profiled.events():
        library, _, name = event.name.partition("::")
        if library in ("aten", "mkldnn"):
            kind = "matrix products" if name in PRODUCTS else name
            threads[event.thread][kind] += event.self_cpu_time_total / 1e6
    return max(threads.values(), key=Counter.total)


def _kernels(call):
    """A recorded step calls no operator, so kernels go by their own names."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        _seconds(call)
    spent = Counter()
    for event in profiled.profiler.kineto_results.events():
        if event.device_type() == DeviceType.CUDA:
            kind = next(kind for kind, names in KERNELS.items() if re.search(names, event.name()))
            spent[kind] += event.duration_ns() / 1e9
    return spent
