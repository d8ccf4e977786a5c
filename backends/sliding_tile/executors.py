"""The sliding-tile executors, and which of them applies to a call."""

from dataclasses import replace

import torch
from torch import Tensor

from ..contract import Call
from ..kernels.launch_settings import architecture_of
from ..kernels.support import fits_hopper, trial_call
from ..refusals import not_in_a_graph
from ..sparse import torch_kernels
from ..sparse.executor_choice import Executor, first_working, why_not_triton
from . import strip_executor, torch_executor, triton_executor
from .geometry import DENSE_WINDOW, Tiling, TokenSequence
from .tile_call import TileCall

TileExecutor = Executor[TileCall, Tensor]

PLAIN = TileExecutor("plain PyTorch", torch_executor.attend_torch)
PLAIN_STRIPS = TileExecutor("variable-length plain PyTorch", strip_executor.attend_strips)
PORTABLE = TileExecutor(
    "portable Triton", lambda sparse: triton_executor.attend_portable(replace(sparse, qk_8bit=False))
)
PORTABLE_8BIT = TileExecutor(
    "portable Triton, 8-bit scores",
    lambda sparse: triton_executor.attend_portable(replace(sparse, qk_8bit=True)),
    tolerance=0.04,
)
HOPPER = TileExecutor("Hopper", triton_executor.attend_hopper)


def _trial(device: torch.device, dtype: torch.dtype, dim: int, executor: TileExecutor) -> tuple[Tensor, Tensor]:
    """Short tiles, global tokens, a mask and summaries: every branch runs, and real calls compile nothing more."""
    sequence = TokenSequence((5, 9, 20), before=7, after=3)

    def tile_call(call: Call) -> TileCall:
        if executor is not PORTABLE_8BIT:  # one late score that overflows a fixed peak
            call.q[..., 0], call.k[..., 0] = 0, 0
            call.q[:, :, 20, 0], call.k[:, :, 800, 0] = 64, 64
        mask = (torch.arange(sequence.tokens, device=call.q.device) != 2)[None, None, None]
        return TileCall(replace(call, mask=mask), Tiling(sequence, (3, 8, 8)), ((1, 1, 1), DENSE_WINDOW), True)

    got = executor.attend(tile_call(trial_call(device, dtype, sequence.tokens, dim))).cpu()
    return got, PLAIN.attend(tile_call(trial_call(torch.device("cpu"), torch.float32, sequence.tokens, dim)))


def _is_on_gpu(q: Tensor) -> bool:
    return q.is_cuda


def declines(call: Call) -> str | None:
    """Why no executor can take this call."""
    if call.mask is not None and not call.has_key_mask:
        return (
            f"Sliding tiles need a key mask, of shape (batch or 1, 1, 1, keys), and got {tuple(call.mask.shape)}. "
            "Use dense attention for this call."
        )
    if call.needs_gradients:
        return "Sliding tiles only run forward, and this call needs gradients. Use dense attention for training."
    if not call.q.dtype == call.k.dtype == call.v.dtype or not call.q.shape[2:] == call.k.shape[2:] == call.v.shape[2:]:
        found = ", ".join(f"{tuple(x.shape[2:])} {x.dtype}" for x in (call.q, call.k, call.v))
        return (
            f"Sliding tiles need q, k and v of one length, head size and dtype, and got {found}. "
            "Use dense attention for this call."
        )
    return not_in_a_graph("sliding-tile attention")


def choose(sparse: TileCall) -> TileExecutor:
    """The fastest executor that works here."""
    chosen = _fastest_on_gpu(sparse) if _is_on_gpu(sparse.dense.q) else PLAIN
    if sparse.qk_8bit and chosen.name != PORTABLE_8BIT.name:
        unused = f"qk_8bit was not used: it would gain nothing with the executor '{chosen.name}' here."
        return chosen.with_notes([unused])
    return chosen


def _fastest_on_gpu(sparse: TileCall) -> TileExecutor:
    q, lack = sparse.dense.q, why_not_triton(sparse.dense)
    candidates = (
        (HOPPER, not lack and fits_hopper(q)),
        (PORTABLE_8BIT, not lack and sparse.qk_8bit and architecture_of(q.device).int8_launches is not None),
        (PORTABLE, not lack),
        (PLAIN_STRIPS, torch_kernels.has_varlen_kernel(q)),
    )
    return first_working((x for x, applies in candidates if applies), PLAIN, _trial, q, [lack] if lack else [])
