"""Which executor takes an adaptive call."""

from collections.abc import Callable
from functools import partial

import torch

from ..contract import Call
from ..dense.functions import backend_for
from ..kernels.adaptive_constants import MAX_TOKENS
from ..sparse.executor_choice import Executor
from ..torch_modes import own_dtypes_and_devices
from .adaptive_call import AdaptiveCall, Outcome
from .torch_attention import attend_in_torch

AdaptiveExecutor = Executor[AdaptiveCall, Outcome]


def _attend(sparse: Callable[[AdaptiveCall], Outcome], adaptive: AdaptiveCall) -> Outcome:
    call = adaptive.dense
    with own_dtypes_and_devices(call.q.device):
        if not adaptive.is_dense:
            return sparse(adaptive)
        errors = call.q.new_zeros(call.q.shape[:2], dtype=torch.float32)
        return Outcome(backend_for("auto", call).attend(call), None, errors.new_ones(len(errors)), errors)


PLAIN: AdaptiveExecutor = Executor("plain PyTorch", partial(_attend, attend_in_torch))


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


def choose(adaptive: AdaptiveCall) -> AdaptiveExecutor:
    """The fastest executor that works here."""
    return PLAIN
