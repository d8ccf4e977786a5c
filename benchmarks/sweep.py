"""Time launch settings on this card, and print its row for `backends/kernels/launch_settings.py`."""

import argparse
import itertools
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

import harness
import reference
from attention_backends.backends.contract import Call
from attention_backends.backends.kernels.launch_settings import Launch, architecture_of, target_of
from attention_backends.backends.sliding_tile.call import SparseCall
from attention_backends.backends.sliding_tile.geometry import PUBLISHED_TILE, Tiling, TokenLayout
from attention_backends.backends.sliding_tile.triton_executor import attend_portable_with
from attention_backends.backends.triton_flash import attend_with

GRID, WINDOW, HEADS = (18, 32, 40), (3, 3, 3), 8
DIMS = (64, 128, 256)
TOLERANCE = 2e-2  # of 8-bit scores; a faulty setting is off by far more


def neighbours(launch: Launch, with_descriptors: bool) -> list[Launch]:
    """Every setting that differs from this one in a single field."""
    choices: dict[str, tuple[int, ...]] = {
        "block_m": (32, 64, 128), "block_n": (32, 64, 128), "warps": (4, 8), "stages": (1, 2, 3),
        "descriptors": (False, True) if with_descriptors else (False,),
    }  # fmt: skip
    return [replace(launch, **{name: value}) for name, values in choices.items() for value in values]  # type: ignore[arg-type]


def climb(start: Launch, attend: Callable[[Launch], Tensor], want: Tensor, descriptors: bool) -> tuple[Launch, float]:
    """From the nearest known card's setting, move to the fastest neighbour until there is no faster one."""
    rows = harness.checked_rows(GRID[0] * GRID[1] * GRID[2])
    milliseconds: dict[Launch, float] = {}
    best = start
    while untried := [x for x in dict.fromkeys(neighbours(best, descriptors)) if x not in milliseconds]:
        for launch in untried:
            try:
                is_right = reference.relative_error(attend(launch)[:, :, rows], want) < TOLERANCE
                outcome = None if is_right else "WRONG RESULT"
            except OutOfResources:
                outcome = "does not fit"
            ms = float("inf") if outcome else harness.time_together({"": partial(attend, launch)}, 0.05)[""]
            milliseconds[launch] = ms
            print(f"  {launch}: {outcome or f'{ms:.2f} ms'}", flush=True)
        best = min(milliseconds, key=milliseconds.__getitem__)
    return best, milliseconds[best]


def sweep(kernel: str, dim: int) -> tuple[Launch, float]:
    print(f"{kernel}, heads of {dim}")
    architecture, layout = architecture_of(harness.DEVICE), TokenLayout(GRID)
    q, k, v = harness.random_qkv(layout.tokens, HEADS, dim)
    call, rows = Call(q, k, v, dim**-0.5), harness.checked_rows(layout.tokens)
    if kernel == "dense_launches":
        want = reference.attention(q[:, :, rows], k, v)
        return climb(architecture.dense_launches_for(dim)[0], partial(attend_with, call, None), want, False)
    sparse = SparseCall(call, Tiling(layout, PUBLISHED_TILE), (WINDOW,) * HEADS, False, kernel == "int8_launches")
    want = reference.sliding_tiles(q, k, v, GRID, PUBLISHED_TILE, sparse.windows, rows=rows)
    has_descriptors = not torch.version.hip and torch.cuda.get_device_capability() >= (9, 0)
    start = architecture.launches_for(dim, sparse.qk_8bit)[0]
    return climb(start, partial(attend_portable_with, sparse), want, has_descriptors)


@torch.inference_mode()
def main() -> None:
    kernels = ["launches", "int8_launches", "dense_launches"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=kernels, default=kernels)
    parser.add_argument("--dims", nargs="+", type=int, choices=DIMS, default=DIMS, help="others keep their setting")
    options = parser.parse_args()
    if not harness.ON_GPU:
        sys.exit("The sweep needs an NVIDIA or AMD GPU.")
    best = {(kernel, dim): sweep(kernel, dim) for kernel, dim in itertools.product(options.kernels, options.dims)}
    known, target = architecture_of(harness.DEVICE), target_of(harness.DEVICE)
    rows = {}
    for kernel in options.kernels:
        before = dict(zip(DIMS, getattr(known, kernel) or known.launches, strict=True))
        rows[kernel] = tuple(best[kernel, dim][0] if dim in options.dims else before[dim] for dim in DIMS)
    print(f"\n{harness.describe_machine()}\n")
    for (kernel, dim), (_, ms) in best.items():
        print(f"{kernel}, heads of {dim}: {ms:.2f} ms")
    print("\nKeep int8_launches only if they are faster than launches. The row:\n")
    print(f"{replace(known, name=target, targets=(target,), **rows)},")  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
