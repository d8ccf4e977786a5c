"""Stand-ins for the flash-attn packages, on the CPU: their signatures, return forms, limits and causal alignment."""

import sys
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import reference
from attention_backends.backends.dense import installed_kernels

MODULES = ("flash_attn", "flash_attn.cute", "flash_attn_interface", "flash_attn_3", "flash_attn_3.flash_attn_interface")


def _dense(q, k, v, scale, causal, alibi_slopes=None):
    for x in (q, k, v):
        assert x.dtype in (torch.float16, torch.bfloat16) and x.numel()
        assert x.shape[3] % 8 == 0 and x.shape[3] <= 256 and x.stride(3) == 1 and x.data_ptr() % 16 == 0
    assert len(q) <= 65535
    assert alibi_slopes is None or (alibi_slopes.dtype, alibi_slopes.shape) == (torch.float32, (len(q), q.shape[2]))
    bottom_right = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    output = reference.attention(*heads_first, bottom_right if causal else None, scale, False, alibi_slopes)
    return output.transpose(1, 2).to(q.dtype).contiguous()


def _varlen(q, k, v, totals_q, totals_k, longest_q, longest_k, scale, causal):
    assert totals_q.dtype == totals_k.dtype == torch.int32
    assert totals_q.diff().max() <= longest_q and totals_k.diff().max() <= longest_k
    spans = zip(pairwise(totals_q.tolist()), pairwise(totals_k.tolist()), strict=True)
    return torch.cat([_dense(q[None, a:b], k[None, c:d], v[None, c:d], scale, causal)[0] for (a, b), (c, d) in spans])


def flash_attn_2():
    def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, alibi_slopes=None):
        assert not dropout_p
        return _dense(q, k, v, softmax_scale, causal, alibi_slopes)

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
    ):
        assert not dropout_p
        return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal)

    def packed(qkv, dropout_p=0.0, softmax_scale=None, causal=False):
        return dense(*qkv.unbind(2), dropout_p, softmax_scale, causal)

    functions = {"flash_attn_func": dense, "flash_attn_varlen_func": varlen, "flash_attn_qkvpacked_func": packed}
    return {"flash_attn": SimpleNamespace(__file__="flash_attn/__init__.py", **functions)}


def flash_attn_3(old=False):
    """Older builds return a tuple, have no packed call and lie in a top-level module."""
    returned = (lambda output: (output, None)) if old else (lambda output: output)

    def dense(q, k, v, softmax_scale=None, causal=False):
        return returned(_dense(q, k, v, softmax_scale, causal))

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
        return returned(_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal))

    module = SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=varlen)
    if old:
        return {"flash_attn_interface": module}
    module.flash_attn_qkvpacked_func = lambda qkv, **options: dense(*qkv.unbind(2), **options)
    return {"flash_attn_3": SimpleNamespace(flash_attn_interface=module), "flash_attn_3.flash_attn_interface": module}


def flash_attn_4():
    def dense(q, k, v, qv=None, softmax_scale=None, causal=False):
        assert qv is None
        return _dense(q, k, v, softmax_scale, causal), None

    def varlen(q, k, v, qv=None, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal):
        assert qv is None
        return _varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal), None

    cute = SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=varlen)
    return {"flash_attn": SimpleNamespace(__file__=None), "flash_attn.cute": cute}


@contextmanager
def bundled_kernel():
    """Gives PyTorch's own operator a CPU implementation, so that its real schema judges the call."""

    def forward(q, k, v, totals_q, totals_k, longest_q, longest_k, dropout, causal, debug, *, scale=None):
        assert not dropout and not debug
        if totals_q is None:
            output = _dense(q, k, v, scale, causal)
        else:
            output = _varlen(q, k, v, totals_q, totals_k, longest_q, longest_k, scale, causal)
        return output, *(torch.empty(0) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        yield


def _forget():
    installed_kernels.checked.cache_clear()
    installed_kernels.failed_trial.cache_clear()
    installed_kernels.loaded.cache_clear()


@contextmanager
def machine(modules, capability=(9, 0), rocm=False):
    """The CPU counts as that GPU, and only `modules` are installed."""
    with pytest.MonkeyPatch.context() as patch:
        for name in MODULES:
            patch.setitem(sys.modules, name, modules.get(name))
        patch.setattr(installed_kernels, "gpu_of", lambda device: installed_kernels.Gpu(rocm, capability))
        _forget()
        try:
            yield
        finally:
            _forget()
