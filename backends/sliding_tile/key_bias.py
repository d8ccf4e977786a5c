"""A key mask as the executors use it."""

import math

import torch
from torch import Tensor

from ..contract import Call

HIDDEN = torch.finfo(torch.float16).min  # ComfyUI hides a key with its dtype's most negative finite value


def key_bias(call: Call) -> Tensor | None:
    """(batch, keys) in float32: at most 0, and minus infinity for a hidden key."""
    if call.mask is None:
        return None
    mask = call.mask[:, 0, 0].expand(call.k.shape[0], call.k.shape[2])
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, -math.inf).float().contiguous()
    bias = mask.float()
    # Softmax ignores a common shift, and summaries weigh each key by exp(bias), which must not overflow or vanish.
    return (bias - bias.amax(1, keepdim=True)).masked_fill(bias <= HIDDEN, -math.inf).contiguous()
