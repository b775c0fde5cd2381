"""Every kernel gives what its formula does in float64, to rounding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from pdsf_lens.models.fast import fusing, kernels

HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def laid_out(weight, layout):
    if layout == "misaligned":
        return torch.cat([weight[0, :1], weight.flatten()])[1:].view_as(weight)
    if layout == "with gaps":
        return weight.repeat(1, 2)[:, : weight.shape[1]]
    return weight.T.contiguous().T if layout == "transposed" else weight


@pytest.mark.parametrize("layout", ["by rows", "transposed", "misaligned", "with gaps"])
@settings(max_examples=100)
@given(
    d_out=st.sampled_from([1, 7, 96, 1536, 3073, 6144, 12_673]),
    d_in=st.sampled_from([1, 5, 24]),
    batch=st.sampled_from([(), (0,), (1, 1), (2, 1), (2, 2), (5,), (3, 40), (513,)]),
    threads=st.sampled_from([1, 2, 3, 16]),
    biased=st.booleans(),
    onednn=st.sampled_from([False, HAS_ONEDNN]),
)
def test_a_kernel_gives_the_product(layout, d_out, d_in, batch, threads, biased, onednn):
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (
        torch.randn(shape, generator=generator)
        for shape in ((d_out, d_in), (d_out,), (*batch, 2 * d_in))
    )
    x = x[..., ::2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "ONEDNN", onednn)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        found = kernels.kernel_for(laid_out(weight, layout), bias if biased else None)(x)
    expected = x.double() @ weight.double().T + bias * biased
    torch.testing.assert_close(found, expected.float(), atol=2e-5, rtol=1e-5)
    assert found.is_contiguous()


@pytest.mark.parametrize("size", [0, 1e-4, 1e-3, 1, 1e6])  # at 1e-3, epsilon counts as much as x
def test_a_fused_norm_gives_the_formula(size):
    generator, norm = torch.Generator().manual_seed(0), LlamaRMSNorm(24, eps=1e-6)
    norm.weight.data.normal_(generator=generator)
    x = size * torch.randn(3, 5, 24, generator=generator).double()
    expected = norm.weight * x / (x.square().mean(dim=-1, keepdim=True) + 1e-6).sqrt()
    torch.testing.assert_close(fusing.fused(norm)(x.float()), expected.float())
