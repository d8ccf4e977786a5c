"""The demo itself, which demo.py starts under an interpreter that has PyTorch: `demo_attention.py [COMFYUI]`."""
# ruff: noqa: E402

import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# The portable Windows build of Python does not look beside the script.
sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("scripts", "tests")]

import checkout
import reference
from random_models import build, collected_reports, randn, sample_wan, start_host, wan_config

checkout.load_pack()

from attention_backends.backends import choose_windows, video_attention
from attention_backends.nodes.attention_backend import AttentionBackendPatch
from attention_backends.nodes.routing.hook import SLOT
from attention_backends.nodes.sliding_tile.tile_node import SlidingTileSettings

GRID_THW = (21, 30, 52)  # Wan at 832x480 and 81 frames
TOKENS = math.prod(GRID_THW)
CHECKED_QUERIES = 256
ON_GPU = torch.cuda.is_available()
# A GPU gets Wan 1.3B's heads, and enough steps to outweigh the planning that every run starts with.
# A CPU gets less of each, to finish in seconds.
HEADS, HEAD_DIM, DTYPE, STEPS = (12, 128, torch.float16, 20) if ON_GPU else (2, 64, torch.float32, 2)


@dataclass(frozen=True)
class Comparison:
    dense_seconds: float
    sparse_seconds: float
    tensors: Sequence[Tensor]  # q, k, v and the output of one sparse call
    tile: Sequence[int]
    windows: Sequence[Sequence[int]]


def seconds(work: Callable[[], Tensor]) -> float:
    if ON_GPU:
        work().cpu()  # compiles the kernels
    start = time.perf_counter()
    work().sum().item()  # reading a value waits for the device
    return time.perf_counter() - start


def through_library() -> Comparison:
    device = "cuda" if ON_GPU else "cpu"
    q, k, v = (randn(name, 1, HEADS, TOKENS, HEAD_DIM).to(device, DTYPE) for name in "qkv")
    tile, windows = choose_windows(q, k, v, GRID_THW)

    def sparse() -> Tensor:
        return video_attention(q, k, v, GRID_THW, windows, tile=tile)

    output = sparse()
    dense_seconds = seconds(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v))
    print(f"One attention call, with the tile {tile} and the windows {windows}\n")
    return Comparison(dense_seconds, seconds(sparse), (q, k, v, output), tile, windows)


def through_nodes(comfyui: Path) -> Comparison:
    start_host(comfyui)
    logging.getLogger("attention_backends").propagate = False  # one report is printed below
    model = build("WAN21_T2V", wan_config(HEADS, dim=HEADS * HEAD_DIM, num_layers=1), DTYPE)
    (settings,) = SlidingTileSettings().make_settings(start_percent=0.0)
    (patched,) = AttentionBackendPatch().patch(model, "sliding_tile", strict=True, settings=settings)
    with collected_reports() as reports:
        tensors = first_video_call(patched)
        dense_seconds = seconds(lambda: sample_wan(model, GRID_THW, STEPS))
        sparse_seconds = seconds(lambda: sample_wan(patched, GRID_THW, STEPS))
    print(f"{STEPS} sampler steps of one layer. The node's report:\n\n{reports[-1]['text']}\n")
    chosen = reports[0]["sliding_tile"]
    return Comparison(dense_seconds, sparse_seconds, tensors, chosen["tile"], chosen["layers"][0]["windows"])


def first_video_call(patched: Any) -> list[Tensor]:
    """Samples one step, and returns what went into the node's hook and what came out."""
    calls: list[Sequence[Tensor]] = []

    def watch(forward: Any, *inputs: Any, **conds: Any) -> Tensor:
        *others, options = inputs

        def hook(func: Any, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Tensor:
            calls.append((q, k, v, options[SLOT](func, q, k, v, **keywords)))
            return calls[-1][-1]

        return forward(*others, options | {SLOT: hook}, **conds)

    watched = patched.clone()
    watched.add_wrapper("diffusion_model", watch)
    sample_wan(watched, GRID_THW, 1)
    return [x.unflatten(-1, (HEADS, HEAD_DIM)).transpose(1, 2) for x in calls[0]]


def error_against_reference(comparison: Comparison) -> float:
    q, k, v, output = comparison.tensors
    rows = torch.linspace(0, TOKENS - 1, CHECKED_QUERIES).long()
    want = reference.sliding_tiles(q, k, v, GRID_THW, comparison.tile, comparison.windows, summarize=True, rows=rows)
    return reference.relative_error(output[:, :, rows], want)


def main() -> int:
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(f"{device}, {DTYPE}: {'x'.join(map(str, GRID_THW))} tokens, {HEADS} heads of {HEAD_DIM}\n", flush=True)
    comparison = through_nodes(Path(sys.argv[1])) if len(sys.argv) > 1 else through_library()
    dense, sparse = comparison.dense_seconds, comparison.sparse_seconds
    error, limit = error_against_reference(comparison), reference.TOLERANCE[DTYPE]
    print(f"Dense          {dense:7.3f} s")
    print(f"Sliding tiles  {sparse:7.3f} s, {dense / sparse:.1f} times as fast")
    print(f"Check          {'passed' if error < limit else 'FAILED'}: error {error:.1e}, limit {limit:.0e}")
    print(f"\nThe check compares {CHECKED_QUERIES} queries with sliding-tile attention computed in float64.")
    print("Random values say nothing about the quality of a real clip: see docs/accuracy.md.")
    return 0 if error < limit else 1


if __name__ == "__main__":
    sys.exit(main())
