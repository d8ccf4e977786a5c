"""Which executor takes a sparse call. A kernel is used only after one small launch of it gave the right result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from ..contract import Call
from ..kernels.launch_settings import architecture_of, target_of
from ..kernels.support import failure_of_check, trial_call, triton_declines, triton_unavailable
from ..sparse import torch_kernels
from ..torch_modes import own_dtypes_and_devices
from . import boxes, plan, strip_executor, strips, torch_executor, triton_executor
from .geometry import DENSE_WINDOW, Tiling, TokenSequence
from .tile_call import TileCall

HOPPER_DIMS = (64, 128)


@dataclass(frozen=True)
class Executor:
    name: str
    attend: Callable[[TileCall], Tensor]
    note: str | None = None  # why a faster one, or `qk_8bit`, was not used


PLAIN = Executor("plain PyTorch", torch_executor.attend_torch)
PLAIN_STRIPS = Executor("variable-length plain PyTorch", strip_executor.attend_strips)
PORTABLE = Executor("portable Triton", lambda sparse: triton_executor.attend_portable(replace(sparse, qk_8bit=False)))
PORTABLE_8BIT = Executor(
    "portable Triton, 8-bit scores", lambda sparse: triton_executor.attend_portable(replace(sparse, qk_8bit=True))
)
HOPPER = Executor("Hopper", triton_executor.attend_hopper)


@cache
def _failed_trial(executor: Executor, device: torch.device, dtype: torch.dtype, dim: int) -> str | None:
    """Short tiles, global tokens, a mask and summaries: every branch runs, and real calls compile nothing more."""
    sequence = TokenSequence((5, 9, 20), before=7, after=3)

    def sparse_call(call: Call) -> TileCall:
        if executor is not PORTABLE_8BIT:  # one late score that overflows a fixed peak
            call.q[..., 0], call.k[..., 0] = 0, 0
            call.q[:, :, 20, 0], call.k[:, :, 800, 0] = 64, 64
        mask = (torch.arange(sequence.tokens, device=call.q.device) != 2)[None, None, None]
        return TileCall(replace(call, mask=mask), Tiling(sequence, (3, 8, 8)), ((1, 1, 1), DENSE_WINDOW), True)

    def trial() -> tuple[Tensor, Tensor]:
        got = executor.attend(sparse_call(trial_call(device, dtype, sequence.tokens, dim))).cpu()
        return got, PLAIN.attend(sparse_call(trial_call(torch.device("cpu"), torch.float32, sequence.tokens, dim)))

    with own_dtypes_and_devices(device):
        failure = failure_of_check(trial, 0.04 if executor is PORTABLE_8BIT else 0.015)
    return failure and f"The kernel '{executor.name}' failed its trial launch: {failure}."


def _is_on_gpu(q: Tensor) -> bool:
    return q.is_cuda


def fits_hopper(q: Tensor) -> bool:
    return q.shape[3] in HOPPER_DIMS and target_of(q.device) == "sm_90"


def hopper_failure(q: Tensor) -> str | None:
    return _failed_trial(HOPPER, q.device, q.dtype, q.shape[3])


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
    return None


def choose(sparse: TileCall) -> Executor:
    """The fastest executor that works here."""
    q = sparse.dense.q
    notes: list[str] = []

    def noted(executor: Executor) -> Executor:
        if sparse.qk_8bit and executor is not PORTABLE_8BIT:
            notes.append(f"qk_8bit was not used: it would gain nothing with the executor '{executor.name}' here.")
        return replace(executor, note=" ".join(notes) or None)

    if not _is_on_gpu(q):
        return noted(PLAIN)
    architecture = architecture_of(q.device)
    if architecture.name == "sm_75":
        notes.append("Triton cannot use the tensor cores of a card this old, and PyTorch can.")
    elif reason := triton_declines(sparse.dense) or triton_unavailable(q.device):
        notes.append(reason)
    has_triton = not notes
    candidates = (
        (HOPPER, has_triton and fits_hopper(q)),
        (PORTABLE_8BIT, has_triton and sparse.qk_8bit and architecture.int8_launches is not None),
        (PORTABLE, has_triton),
        (PLAIN_STRIPS, torch_kernels.has_varlen_kernel(q)),
    )
    for executor in (executor for executor, applies in candidates if applies):
        failure = _failed_trial(executor, q.device, q.dtype, q.shape[3])
        if failure is None:
            return noted(executor)
        notes.append(failure)
    return noted(PLAIN)


def release_caches() -> None:
    """Free every table that is kept on a device."""
    for cached in (
        plan.block_table,
        triton_executor.pack_tables,
        boxes.box_batches,
        strips.strips_of,
        torch_executor.positions_of,
    ):
        cached.cache_clear()
