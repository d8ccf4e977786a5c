"""A CPU model of Ascend's attention operators: their documented maths, defaults and limits. It is no kernel."""

import math
import sys
from types import SimpleNamespace

import torch

from attention_backends.backends.dense import npu

SOC = {"910": 101, "310P": 202, "910B": 222, "310B": 240, "A3": 251, "950": 260}
LACKS_ON_310P = {"bfloat16", "float32", "query mask", "soft mask", "causal", "alibi"}
INT32_MAX = 2**31 - 1


def require(condition, limit):
    if not condition:
        raise RuntimeError(f"the operator's limit is broken: {limit}")


def _heads_first(q, k, v, heads, layout):
    require(layout in ("BSND", "BNSD"), "a 4-D layout")
    require(q.dtype == k.dtype == v.dtype, "one dtype")
    require(q.numel() and k.numel(), "no empty tensors")
    q, k, v = (x.transpose(1, 2) if layout == "BSND" else x for x in (q, k, v))
    require(q.shape[1] == heads <= 256, "the head count is q's, at most 256")
    require(k.shape == v.shape and q.shape[3] == k.shape[3], "k and v have one shape")
    require(heads % k.shape[1] == 0, "query heads are a multiple of key heads")
    return q, k, v


def _attention(q, k, v, layout, scale, pse=None, excluded=None):
    dtype = q.dtype
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q.float() @ k.transpose(2, 3) + (0 if pse is None else pse.float())) * scale
    if excluded is not None:
        scores = scores.masked_fill(excluded, -math.inf)
    output = (scores.softmax(-1) @ v).to(dtype)
    return output.transpose(1, 2).contiguous() if layout == "BSND" else output


class Chip:
    def __init__(self, name):
        self.name = name
        self.launches = []
        self.largest_mask = 0

    def npu_fusion_attention(
        self,
        query,
        key,
        value,
        head_num,
        input_layout,
        pse=None,
        padding_mask=None,
        atten_mask=None,
        scale=1.0,
        keep_prob=1.0,
        pre_tockens=INT32_MAX,
        next_tockens=INT32_MAX,
        inner_precise=0,
    ):
        require(self.name in ("910B", "A3", "950"), "a training chip")
        require(padding_mask is None and keep_prob == 1.0, "no padding_mask, no dropout")
        q, k, v = _heads_first(query, key, value, head_num, input_layout)
        (batch, heads, queries, dim), keys = q.shape, k.shape[2]
        require(q.dtype in (torch.float16, torch.bfloat16, torch.float32), "a supported dtype")
        require(dim <= 768 and dim % 4 == 0 and max(queries, keys) <= 10**6, "head size and lengths")
        if pse is not None:
            shapes = [(batch, heads, queries, keys), (1, heads, queries, keys), (batch, heads, 1, keys)]
            require(pse.shape in shapes and pse.dtype == q.dtype, f"pse is one of {shapes}, of q's dtype")
            require(pse.isfinite().all(), "pse is finite")
        excluded = None
        if atten_mask is not None:
            shapes = [(*leading, queries, keys) for leading in ((), (1, 1), (batch, 1), (batch, heads))]
            require(atten_mask.shape in shapes, f"atten_mask is one of {shapes}")
            require(atten_mask.dtype in (torch.bool, torch.uint8), "atten_mask is bool or uint8")
            ahead = torch.arange(keys) - torch.arange(queries)[:, None]
            excluded = atten_mask.bool() | (ahead > next_tockens) | (-ahead > pre_tockens)
            require(inner_precise == 2 or not excluded.all(-1).any(), "a fully excluded row needs inner_precise=2")
        self.launches.append("npu_fusion_attention")
        self.largest_mask = max(self.largest_mask, *(0 if x is None else x.numel() for x in (pse, atten_mask)))
        unused = torch.empty(0)
        return _attention(q, k, v, input_layout, scale, pse, excluded), unused, unused, unused, 0, 0, 0

    def npu_prompt_flash_attention(
        self,
        query,
        key,
        value,
        *,
        num_heads=1,
        scale_value=1.0,
        next_tokens=0,
        input_layout="BSH",
        num_key_value_heads=0,
    ):
        """As on a 310P. Masks are not modelled: the backend passes none, and one would raise TypeError here."""
        require(self.name == "310P", "an inference chip")
        require(all(x.is_contiguous() for x in (query, key, value)), "contiguous inputs")
        q, k, v = _heads_first(query, key, value, num_heads, input_layout)
        require(k.shape[1] == (num_key_value_heads or num_heads), "num_key_value_heads is k's head count")
        require(q.dtype == torch.float16, "float16")
        require(q.shape[3] <= 512 and q.shape[3] % 16 == 0, "an aligned head size of at most 512")
        require(len(q) <= 128 and max(q.shape[2], k.shape[2]) <= 65535, "batch and lengths")
        require(input_layout == "BNSD" or num_heads * q.shape[3] < 65535, "heads times head size")
        require(next_tokens in (0, INT32_MAX), "no band")
        self.launches.append("npu_prompt_flash_attention")
        return _attention(q, k, v, input_layout, scale_value)


def treat_cpu_as_npu(monkeypatch):
    monkeypatch.setattr(npu, "DEVICE_TYPE", "cpu")


def install(monkeypatch, name):
    """Make `torch_npu` a model of that chip, with the CPU as its device."""
    chip = Chip(name)
    module = SimpleNamespace(
        npu=SimpleNamespace(get_soc_version=lambda: SOC[name]),
        npu_fusion_attention=chip.npu_fusion_attention,
        npu_prompt_flash_attention=chip.npu_prompt_flash_attention,
    )
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    treat_cpu_as_npu(monkeypatch)
    return chip
