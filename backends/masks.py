"""Masks, causality and ALiBi, turned into the forms that kernels take."""

import math

import torch
from torch import Tensor

from .contract import Call

# Models hide a key by adding -inf, their dtype's minimum or -10000, which bfloat16 rounds to -9984.
HIDDEN_BELOW = -9000.0
HIDDEN = torch.finfo(torch.float16).min  # ComfyUI hides a key with its dtype's most negative finite value


def additive(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.full_like(mask, -math.inf, dtype=dtype).masked_fill(mask, 0.0)
    return mask.to(dtype)


def blind_rows(mask: Tensor) -> Tensor:
    """True for a query that sees no key. The key axis stays, with size 1."""
    if mask.dtype == torch.bool:
        return ~mask.any(-1, keepdim=True)
    return (mask == -math.inf).all(-1, keepdim=True)  # on XLA, the maximum of such a row is finite


def peak_at_zero(bias: Tensor) -> Tensor:
    """The same softmax, with the entries that matter near zero, where 16-bit floats are precise."""
    peak = bias.amax(-1, keepdim=True)
    return bias - peak.masked_fill(peak == -math.inf, 0.0)


def hidden_and_soft(mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """Split a mask into the pairs that it hides and the bias, if any, on the others. Waits for the device."""
    if mask.dtype == torch.bool:
        return ~mask, None
    bias = peak_at_zero(mask.float())
    hidden = bias < HIDDEN_BELOW
    soft = bias.masked_fill_(hidden, 0.0)
    return hidden, soft if soft.any() else None


def mask_of_rows(call: Call, start: int, stop: int) -> Tensor | None:
    """One mask for the queries from `start` to `stop` that holds the call's mask, causality and ALiBi."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    mask = call.mask
    if mask is not None:
        mask = (mask[:, :, start:stop] if mask.shape[2] > 1 else mask).expand(-1, -1, -1, keys)
    if not call.causal and call.alibi_slopes is None:
        return mask
    i = torch.arange(start, stop, dtype=torch.int32, device=call.q.device).view(1, 1, -1, 1)
    j = torch.arange(keys, dtype=torch.int32, device=call.q.device)
    if call.alibi_slopes is not None:
        alibi = -call.alibi_slopes.float()[:, :, None, None] * (i + (keys - queries) - j).abs()
        mask = alibi if mask is None else alibi + additive(mask)
    if call.causal:
        mask = j <= i if mask is None else torch.where(j <= i, additive(mask), -math.inf)
    assert mask is not None
    return mask if mask.dtype == torch.bool else peak_at_zero(mask)


def key_bias(call: Call) -> Tensor | None:
    """A key mask as (batch, keys) in float32: at most 0, and minus infinity for a hidden key."""
    if call.mask is None:
        return None
    mask = call.mask[:, 0, 0].expand(call.k.shape[0], call.k.shape[2])
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, -math.inf).float().contiguous()
    bias = mask.float()
    # Softmax ignores a common shift, and summaries weigh each key by exp(bias), which must not overflow or vanish.
    return (bias - bias.amax(1, keepdim=True)).masked_fill(bias <= HIDDEN, -math.inf).contiguous()
