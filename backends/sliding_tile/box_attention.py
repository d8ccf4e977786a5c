"""Attention for a batch of boxes, through PyTorch's own kernels."""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import pad

from ..contract import Call
from ..npu import NPU
from ..pytorch import PYTORCH
from .key_bias import HIDDEN


def _parameters(q: Tensor) -> "cuda.SDPAParams":
    return cuda.SDPAParams(q, q, q, None, 0.0, False, False)


def _has_efficient_kernel(q: Tensor) -> bool:
    return q.is_cuda and q.shape[3] % 8 == 0 and cuda.can_use_efficient_attention(_parameters(q))


def has_flash_kernel(q: Tensor) -> bool:
    """Flash takes no bias. Where it exists it is still worth giving the few biased keys a call of their own."""
    return _has_efficient_kernel(q) and cuda.can_use_flash_attention(_parameters(q))


def _efficient(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    if bias is not None:
        keys = k.shape[2]
        aligned = pad(bias.to(q.dtype), (0, -keys % 16))[:, None, None, :keys]
        bias = aligned.expand(*q.shape[:3], keys)
    out, log_total, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=scale)
    return out, log_total[:, :, : q.shape[2]]


def attend_boxes(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> Tensor:
    """`bias` is (boxes, keys). cuDNN is avoided: it compiles for each new shape, and boxes come in hundreds."""
    if bias is None and has_flash_kernel(q):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[0]
    if _has_efficient_kernel(q):
        return _efficient(q, k, v, scale, bias)[0]
    call = Call(q, k, v, scale, None if bias is None else bias.to(q.dtype)[:, None, None])
    fused_on_npu = q.device.type == "npu" and not (NPU.unavailable(q.device) or NPU.declines(call))
    return (NPU if fused_on_npu else PYTORCH).attend(call)


def attend_boxes_and_tail(
    q: Tensor, k: Tensor, v: Tensor, scale: float, tail_k: Tensor, tail_v: Tensor, tail_bias: Tensor, shift: float
) -> Tensor:
    """One softmax over each box's own keys and a biased tail that all boxes share. `shift` is added to the bias."""
    out, log_total, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)
    tail_k, tail_v = (x.expand(len(q), -1, -1, -1) for x in (tail_k, tail_v))
    # Finite, since PyTorch's versions disagree on the total of a row that sees nothing.
    tail_out, tail_log_total = _efficient(q, tail_k, tail_v, scale, tail_bias.clamp(min=HIDDEN))
    tail_share = (tail_log_total - log_total + shift).sigmoid()
    return out.lerp_(tail_out, tail_share[..., None].to(out.dtype))
