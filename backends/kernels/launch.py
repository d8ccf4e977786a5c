"""What every launch needs: tensors in a form that compiles once, and settings that fit the card."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..contract import BackendError, Call
from .launch_settings import Launch

ALIGNMENT_BYTES = 16
LOG2_E = math.log2(math.e)
# For every launch. The softmax counts on fused multiply-adds, which Triton plans to turn off by default.
COMPILE_OPTIONS = {"enable_fp_fusion": True}

Result = TypeVar("Result")

_too_large: set[tuple[Hashable, Launch]] = set()


def stride_unit(dim: int) -> int:
    """Strides are passed as multiples of this, so the compiler sees their alignment and no size recompiles."""
    return math.gcd(dim, 8)


def head_constants(dim: int) -> dict[str, int]:
    """A head is padded to `WIDTH` in registers. 32 is the least that an 8-bit product takes."""
    return {"DIM": dim, "WIDTH": max(32, 1 << (dim - 1).bit_length()), "STRIDE_UNIT": stride_unit(dim)}


def unit_strides(x: Tensor) -> list[int]:
    unit = stride_unit(x.shape[-1])
    return [stride // unit for stride in x.stride()[:-1]]


def starts_aligned(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """The part of alignment that shapes and strides do not tell. It is cheap enough to ask on every small call."""
    if torch.compiler.is_compiling():  # the compiler aligns its kernels' inputs, and its tensors have no address
        return True
    if q.is_cuda:
        return (q.data_ptr() | k.data_ptr() | v.data_ptr()) % ALIGNMENT_BYTES == 0
    offsets = int(q.storage_offset()) | int(k.storage_offset()) | int(v.storage_offset())
    return offsets * q.itemsize % ALIGNMENT_BYTES == 0


def has_aligned_strides(x: Tensor) -> bool:
    batch, head, token, channel = x.stride()
    return channel == 1 and (batch | head | token) % stride_unit(x.shape[3]) == 0


def aligned(x: Tensor) -> Tensor:
    """Fused kernels load 16 bytes at a time. Some refuse other rows, and cuDNN's reads the wrong numbers."""
    if has_aligned_strides(x) and starts_aligned(x, x, x):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def kernel_ready(call: Call) -> Call:
    """The same call with aligned rows. No tensor that a model hands over needs a copy."""
    q, k, v = call.q, call.k, call.v
    if starts_aligned(q, k, v) and has_aligned_strides(q) and has_aligned_strides(k) and has_aligned_strides(v):
        return call
    return replace(call, q=aligned(q), k=aligned(k), v=aligned(v))


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whichever one the tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def in_parallel(device: torch.device, launch: Callable[[], None] | None) -> Iterator[None]:
    """Starts `launch` on a stream of its own. Whatever comes after the block waits for both."""
    if launch is None or device.type != "cuda":
        yield launch() if launch else None
        return
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            launch()
        yield
    finally:  # also after an interrupt, or kernels that are still queued would write to memory that was freed
        main.wait_stream(side)


def run_first_that_fits(variant: Hashable, launches: Sequence[Launch], run: Callable[[Launch], Result]) -> Result:
    """`variant` is whatever else decides a kernel's size; a setting found too large for it is not tried again."""
    from triton.runtime.errors import OutOfResources

    for launch in launches:
        if (variant, launch) not in _too_large:
            try:
                return run(launch)
            except OutOfResources:
                _too_large.add((variant, launch))
    raise BackendError(
        "The Triton kernel needs more shared memory than this card has, even with its smallest blocks. "
        "Use the auto backend."
    )
