"""Which executor takes an adaptive call. A kernel is used only after one small launch gave the right result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..contract import Call
from ..dense.functions import backend_for
from ..kernels.adaptive_constants import MAX_TOKENS
from ..kernels.compile_ahead import compile_ahead
from ..kernels.launch_settings import architecture_of
from ..kernels.support import fits_hopper, trial_call
from ..sparse.executor_choice import Executor, first_working, why_not_triton
from ..torch_modes import own_dtypes_and_devices
from .adaptive_call import AdaptiveCall, Outcome
from .groups import Groups
from .torch_attention import attend_in_torch, group_in_torch
from .triton_attention import (
    EIGHT_BIT_KERNELS,
    HOPPER_KERNELS,
    PORTABLE_KERNELS,
    Kernels,
    attend_in_triton,
    group_in_triton,
)

AdaptiveExecutor = Executor[AdaptiveCall, Outcome]

TRIAL_TOLERANCE = 0.03  # the draw's own error is about a third of it


def _attend(sparse: Callable[[AdaptiveCall], Outcome], adaptive: AdaptiveCall) -> Outcome:
    call = adaptive.dense
    with own_dtypes_and_devices(call.q.device):
        if not adaptive.is_dense:
            return sparse(adaptive)
        errors = call.q.new_zeros(call.q.shape[:2], dtype=torch.float32)
        return Outcome(backend_for("auto", call).attend(call), None, errors.new_ones(len(errors)), errors)


PLAIN: AdaptiveExecutor = Executor("plain PyTorch", partial(_attend, attend_in_torch))


def _in_triton(name: str, kernels: Kernels, tolerance: float = TRIAL_TOLERANCE) -> AdaptiveExecutor:
    return Executor(name, partial(_attend, partial(attend_in_triton, kernels)), tolerance)


PORTABLE = _in_triton("portable Triton", PORTABLE_KERNELS)
PORTABLE_8BIT = _in_triton("portable Triton, 8-bit", EIGHT_BIT_KERNELS, 2 * TRIAL_TOLERANCE)
HOPPER = _in_triton("Hopper", HOPPER_KERNELS)


def _trial(
    is_masked: bool, device: torch.device, dtype: torch.dtype, dim: int, executor: AdaptiveExecutor
) -> tuple[Tensor, Tensor]:
    """Eight kinds of token, each nearly uniform. If every kernel is right, a sample gives the dense result."""
    call = trial_call(torch.device("cpu"), torch.float32, 1020, dim)
    q, k, v = (x[:, :, torch.arange(1020) % 8] + 0.02 * x for x in (call.q, call.k, call.v))
    q[..., 0], k[..., 0] = 0, 0
    q[:, :, 2, 0], k[:, :, 800, 0] = 64, 64  # one late score that overflows a fixed peak
    visible = torch.arange(1020)[None, None, None] != (5 if is_masked else -1)
    want = (q @ k.mT * call.scale).masked_fill(~visible, -torch.inf).softmax(3) @ v
    q, k, v = (x.to(device, dtype) for x in (q, k, v))
    call = replace(call, q=q, k=k, v=v, mask=visible.to(device) if is_masked else None)
    attend = partial(executor.attend, AdaptiveCall(call, 0.6, exact=(range(7),)))
    compile_ahead(attend)
    return attend().output.cpu(), want


_TRIALS = {is_masked: partial(_trial, is_masked) for is_masked in (False, True)}


def declines(call: Call) -> str | None:
    """Why no executor can take this call."""
    q, k, v = call.q, call.k, call.v
    if call.mask is not None and not call.has_key_mask:
        need, found = "a key mask, of shape (batch or 1, 1, 1, keys)", f"one of {tuple(call.mask.shape)}"
    elif call.needs_gradients:
        need, found = "a call without gradients", "one that needs them"
    elif not q.dtype == k.dtype == v.dtype or q.shape[3] != v.shape[3]:
        need, found = "q, k and v of one head size and dtype", ", ".join(f"{x.shape[3]} {x.dtype}" for x in (q, k, v))
    elif max(q.shape[2], k.shape[2]) > MAX_TOKENS:
        need, found = f"at most {MAX_TOKENS:,} tokens", f"{max(q.shape[2], k.shape[2]):,}"
    else:
        return None
    return f"Adaptive attention needs {need}, and got {found}. Use dense attention for this call."


def _is_on_gpu(q: Tensor) -> bool:
    return q.is_cuda


def choose(adaptive: AdaptiveCall) -> AdaptiveExecutor:
    """The fastest executor that works here."""
    call = adaptive.dense
    if not _is_on_gpu(call.q) or adaptive.is_dense:
        return PLAIN
    if reason := why_not_triton(call):
        return PLAIN.with_notes([reason])
    has_int8 = adaptive.eight_bit and architecture_of(call.q.device).int8_launches is not None
    candidates = (HOPPER, fits_hopper(call.q)), (PORTABLE_8BIT, has_int8), (PORTABLE, True)
    return first_working((x for x, applies in candidates if applies), PLAIN, _TRIALS[call.mask is not None], call.q)


def find_groups(adaptive: AdaptiveCall) -> Groups:
    """Those that the chosen executor would make."""
    q = adaptive.dense.q
    if not q.numel() or not adaptive.ordinary_keys:
        return Groups(q.new_zeros(*q.shape[:2], adaptive.ordinary_queries, dtype=torch.int16))
    with own_dtypes_and_devices(q.device):
        return group_in_torch(adaptive) if choose(adaptive).attend is PLAIN.attend else group_in_triton(adaptive)
