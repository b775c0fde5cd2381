"""Recording a part of a decode step as a CUDA graph."""

from functools import cache
from typing import Any

import torch

from pdsf_lens.models.taps import Resid, Segment


@cache
def _streams(device: torch.device) -> tuple[Any, Any]:
    """One to warm up on and one to record on. Each new stream would keep a workspace."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


def record_cuda_graph(segment: Segment, device: torch.device) -> Segment:
    """Record `segment`, and check one replay against running it."""
    own, (side, taped) = torch.cuda.current_stream(device), _streams(device)
    with torch.cuda.device(device), torch.cuda.stream(own):  # which a failed capture leaves unset
        side.wait_stream(own)
        with torch.cuda.stream(side):
            expected = segment().float()
        own.wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=taped, capture_error_mode="thread_local"):
            output = segment()

    def again() -> Resid:
        graph.replay()
        return output

    if not (again() - expected).norm() <= 8 * torch.finfo(output.dtype).eps * expected.norm():
        raise RuntimeError("The recorded step does not reproduce the eager one.")
    return again
