"""`auto`: the fastest exact backend for a device and a call. It is a fixed rule, so a seed repeats."""

import torch

from . import flash, npu, triton_flash
from .contract import Backend, Call
from .pytorch import PYTORCH, is_small


def _triton() -> Backend:
    return triton_flash.TRITON_AMD if torch.version.hip else triton_flash.TRITON_NVIDIA


def _takes(backend: Backend, call: Call) -> bool:
    return backend.unavailable(call.q.device) is None and backend.declines(call) is None


def choose(call: Call) -> Backend:
    """A backend that takes `call`, or else pytorch, which declines only mixed dtypes."""
    if is_small(call):
        return PYTORCH
    if triton_flash.beats_sdpa(call):
        return _triton()
    if flash.beats_sdpa(call) and flash.FLASH.declines(call) is None:
        return flash.FLASH
    return npu.NPU if _takes(npu.NPU, call) else PYTORCH


def choose_varlen(call: Call) -> Backend:
    """For packed sequences, one launch for all beats a launch for each."""
    candidates = (flash.FLASH, _triton()) if call.q.is_cuda else (npu.NPU,)
    return next((backend for backend in candidates if _takes(backend, call)), PYTORCH)
