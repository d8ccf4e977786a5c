"""The library's dense attention functions, and the checks that turn their arguments into a `Call`."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from . import auto, chunks
from .contract import Backend, BackendError, Call, Sequences
from .refusals import dtype_name
from .table import BACKENDS

_AXES = {"bhsd": "(batch, heads, tokens, dim)", "bshd": "(batch, tokens, heads, dim)"}


def make_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    alibi_slopes: Tensor | None = None,
    layout: str = "bhsd",
) -> Call:
    """Check the arguments of an attention call. Mixed dtypes pass here, and every backend declines them."""
    if layout not in _AXES:
        raise ValueError(f"layout is {layout!r}. Use 'bhsd' for {_AXES['bhsd']} or 'bshd' for {_AXES['bshd']}.")
    _check_tensors(q, k, v, 4, _AXES[layout])
    if layout == "bshd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    (batch, heads, queries, dim), (k_batch, k_heads, keys, k_dim), (v_batch, v_heads, values, _) = (
        q.shape,
        k.shape,
        v.shape,
    )
    if not batch == k_batch == v_batch:
        raise ValueError(f"q, k and v have batches of {batch}, {k_batch} and {v_batch}. Expand them to one size.")
    if k_heads != v_heads or keys != values:
        raise ValueError(
            f"k has {k_heads} heads of {keys} tokens, but v has {v_heads} of {values}. Pass one value for each key."
        )
    if not heads or not k_heads or heads % k_heads:
        raise ValueError(
            f"q has {heads} heads, which is no multiple of the {k_heads} of k and v. "
            f"Check that they are laid out as {_AXES[layout]}, or pass the other layout."
        )
    if dim != k_dim or not dim:
        raise ValueError(f"q has heads of {dim} and k of {k_dim}. Give both the same head size, at least 1.")
    if scale is None:
        scale = dim**-0.5
    elif not 0 < scale < math.inf:
        raise ValueError(f"scale is {scale}. Pass a positive number, or None for 1 / sqrt(head size).")
    if mask is not None:
        mask = _checked_mask(mask, (batch, heads, queries, keys), q.device)
    if alibi_slopes is not None:
        alibi_slopes = _checked_slopes(alibi_slopes, batch, heads, q.device)
    return Call(q, k, v, float(scale), mask, bool(causal), alibi_slopes)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, rank: int, axes: str) -> None:
    for x in (q, k, v):
        if not isinstance(x, Tensor):
            raise ValueError(f"q, k and v must be tensors, but one is a {type(x).__name__}. Use torch.as_tensor().")
        if x.ndim != rank:
            raise ValueError(f"q, k and v must be {axes}, but one has shape {tuple(x.shape)}. Reshape it.")
        if not x.is_floating_point():
            raise ValueError(f"q, k and v must hold floats, but one is {dtype_name(x.dtype)}. Convert it.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on {q.device}, {k.device} and {v.device}. Move them to one device.")


def _checked_mask(mask: Tensor, scores_shape: tuple[int, ...], device: torch.device) -> Tensor:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = dtype_name(mask.dtype) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"mask is {found}. Pass a bool tensor (True is visible), or a float tensor to add to the scores."
        )
    if mask.device != device:
        raise ValueError(f"mask is on {mask.device} and q on {device}. Move the mask to q's device.")
    shape = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if len(shape) > 4 or any(size not in (1, full) for size, full in zip(shape, scores_shape, strict=True)):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}, which does not broadcast to (batch, heads, queries, keys) = "
            f"{scores_shape}. Pass a key-padding mask as (batch, 1, 1, keys)."
        )
    if mask.ndim < 4:
        mask = mask.view(shape)
    for axis in range(3):  # undo `expand`, so that a key mask is seen to be one
        if shape[axis] > 1 and mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    return mask


def _checked_slopes(slopes: Tensor, batch: int, heads: int, device: torch.device) -> Tensor:
    slopes = torch.as_tensor(slopes, dtype=torch.float32, device=device)
    if slopes.shape not in ((heads,), (1, heads), (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {tuple(slopes.shape)}. Pass ({heads},) or ({batch}, {heads}): one for each head."
        )
    return torch.atleast_2d(slopes).contiguous()


def _checked_totals(totals: Tensor | Sequence[int], name: str, tokens: int) -> list[int]:
    as_tensor = torch.as_tensor(totals)
    numbers = as_tensor.tolist()
    if as_tensor.ndim != 1 or len(numbers) < 2 or as_tensor.is_floating_point():
        problem = "is no list of at least two integers"
    elif numbers[0] != 0 or numbers[-1] != tokens:
        problem = f"runs from {numbers[0]} to {numbers[-1]}"
    elif any(end < start for start, end in pairwise(numbers)):
        problem = "decreases"
    else:
        return numbers
    raise ValueError(f"{name} {problem}. Pass the running totals of the lengths, from 0 to {tokens}.")


def _checked_sequences(call: Call, totals_q: Tensor | Sequence[int], totals_k: Tensor | Sequence[int]) -> Sequences:
    queries = _checked_totals(totals_q, "cu_seqlens_q", call.q.shape[2])
    keys = _checked_totals(totals_k, "cu_seqlens_k", call.k.shape[2])
    if len(queries) != len(keys):
        raise ValueError(
            f"cu_seqlens_q has {len(queries) - 1} sequences and cu_seqlens_k {len(keys) - 1}. Give both as many."
        )
    on_q, on_k = (torch.tensor(totals, dtype=torch.int32, device=call.q.device) for totals in (queries, keys))
    longest_q, longest_k = (max(end - start for start, end in pairwise(totals)) for totals in (queries, keys))
    return Sequences(on_q, on_k, longest_q, longest_k)


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(
            f"There is no dense backend {name!r}. Use one of auto, {', '.join(BACKENDS)}, "
            "or video_attention() for sliding tiles."
        )


def backend_for(name: str, call: Call, varlen: bool = False) -> Backend:
    """The backend of that name, or the choice of `auto`. Raises unless it can compute `call`."""
    if name == "auto":
        backend = auto.first_fused(call) if varlen else auto.choose(call)
    else:
        check_backend_name(name)
        backend = BACKENDS[name]
        if reason := backend.unavailable(call.q.device):
            raise BackendError(reason)
    if reason := backend.declines(call):
        raise BackendError(reason)
    return backend


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    backend: str = "auto",
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    alibi_slopes: Tensor | None = None,
    layout: str = "bhsd",
) -> Tensor:
    """Exact attention. The output has the layout and dtype of `q`; a query that sees no key gives zeros.

    Args:
        k, v: May have fewer heads than `q`; each then serves consecutive query heads.
        backend: "auto", or a name in `table.BACKENDS`.
        mask: Broadcasts to (batch, heads, queries, keys). True is visible; floats are added to the scores.
        scale: Multiplies the scores. The default is 1 / sqrt(head size).
        causal: Query `i` sees the keys up to `i`, also when the lengths differ.
        alibi_slopes: (heads,) or (batch, heads). Adds `-slope * abs(i + keys - queries - j)` to the scaled score.
        layout: "bhsd" for (batch, heads, tokens, dim), "bshd" for (batch, tokens, heads, dim).

    Raises:
        ValueError: The arguments do not describe an attention call.
        BackendError: The backend cannot run on this machine, or cannot take this call.
    """
    call = make_call(q, k, v, mask=mask, scale=scale, causal=causal, alibi_slopes=alibi_slopes, layout=layout)
    output = backend_for(backend, call).attend(call)
    return output.transpose(1, 2) if layout == "bshd" else output


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | Sequence[int],
    cu_seqlens_k: Tensor | Sequence[int],
    *,
    backend: str = "auto",
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """`attention` within each of several sequences that lie end to end in (tokens, heads, dim) tensors.

    `cu_seqlens_q` and `cu_seqlens_k` are the running totals of the sequences' lengths, from 0.
    """
    _check_tensors(q, k, v, 3, "(tokens, heads, dim)")
    call = make_call(q[None], k[None], v[None], scale=scale, causal=causal, layout="bshd")
    sequences = _checked_sequences(call, cu_seqlens_q, cu_seqlens_k)
    chosen = backend_for(backend, call, varlen=True)
    if chosen.attend_varlen is None:
        output = chunks.by_sequence(call, sequences, chosen.attend)
    else:
        output = chosen.attend_varlen(call, sequences)
    return output[0].transpose(0, 1)
