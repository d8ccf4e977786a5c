"""The first call with an empty kernel cache, and whether later sizes, windows and prompts compile anything more."""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import harness
from attention_backends.backends import adaptive_attention, video_attention
from harness import WAN_480P, WAN_720P

TILES, WIDE_TILES = (partial(video_attention, windows=windows) for windows in ("3,3,3", "1,*,*"))
# Each method's name, and its calls: what is new in it, its function, its grid and its text tokens.
CALLS: dict[str, list[tuple[str, Callable[..., object], tuple[int, int, int], int]]] = {
    "adaptive": [
        ("first call: 21x45x80", adaptive_attention, WAN_720P, 0),
        ("a new size: 21x30x52", adaptive_attention, WAN_480P, 0),
        ("31x22x40, 77 exact tokens", partial(adaptive_attention, density=0.3, exact=range(77)), (31, 22, 40), 77),
    ],
    "tiles": [
        ("first call: 21x45x80, window 3,3,3", TILES, WAN_720P, 0),
        ("a new size: 21x30x52", TILES, WAN_480P, 0),
        ("31x22x40, 77 text tokens, window 1,*,*", WIDE_TILES, (31, 22, 40), 77),
        ("first call with auto windows: 21x45x80", video_attention, WAN_720P, 0),
        ("auto windows at a new size: 21x30x52", video_attention, WAN_480P, 0),
    ],
}


def rows(method: str, cache: Path) -> Iterator[list[str]]:
    known = 0
    for name, attend, grid, text in CALLS[method]:
        qkv = harness.random_qkv(text + math.prod(grid), 40)
        seconds = harness.seconds_of(partial(attend, *qkv, grid=grid, before=text))
        compiled = len([*cache.glob("*/*.cubin"), *cache.glob("*/*.hsaco")])
        yield [name, f"{seconds:.2f}", str(compiled - known)]
        known = compiled


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", nargs="?", choices=CALLS, default="adaptive")
    method = parser.parse_args().method
    if not harness.ON_GPU:
        sys.exit("This benchmark needs a GPU: on a CPU nothing is compiled.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        columns = "40 heads", "Seconds", "Kernels compiled"
        harness.print_table(harness.describe_machine(), columns, rows(method, Path(cache)))


if __name__ == "__main__":
    main()
