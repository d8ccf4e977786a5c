"""Which of a sparse method's executors takes a call: the fastest whose small launch gave the right result."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..contract import Call
from ..kernels.launch_settings import architecture_of
from ..kernels.support import TRIAL_TOLERANCE, failed_trial, triton_declines, triton_unavailable

MethodCall = TypeVar("MethodCall")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Executor(Generic[MethodCall, Result]):
    name: str
    attend: Callable[[MethodCall], Result]
    tolerance: float = TRIAL_TOLERANCE  # of its trial's relative error
    note: str | None = None  # why a faster one was not used

    def with_notes(self, notes: Iterable[str]) -> "Executor[MethodCall, Result]":
        return replace(self, note=" ".join(filter(None, [self.note, *notes])) or None)


# Runs an executor on a small call of this device, dtype and head size. Returns its result and the right one.
# Verdicts are remembered by the function, so it has to be the same object each time.
ExecutorTrial = Callable[[torch.device, torch.dtype, int, Executor[Any, Any]], tuple[Tensor, Tensor]]


def first_working(
    candidates: Iterable[Executor[MethodCall, Result]],
    fallback: Executor[MethodCall, Result],
    trial: ExecutorTrial,
    q: Tensor,
    notes: Sequence[str] = (),
) -> Executor[MethodCall, Result]:
    """The first candidate that passes `trial` for tensors like `q`, or else `fallback`, which gets no trial.

    Its note holds `notes`, then the failure of each candidate before it.
    """
    notes = list(notes)
    for executor in candidates:
        failure = failed_trial(trial, executor.tolerance, q.device, q.dtype, q.shape[3], executor)
        if failure is None:
            return executor.with_notes(notes)
        notes.append(f"The kernel '{executor.name}' failed its trial launch: {failure}.")
    return fallback.with_notes(notes)


def why_not_triton(call: Call) -> str | None:
    """For a call on a GPU: why a sparse method should leave its Triton kernels aside."""
    if architecture_of(call.q.device).name == "sm_75":
        return "Triton cannot use the tensor cores of a card this old, and PyTorch can."
    return triton_declines(call) or triton_unavailable(call.q.device)
