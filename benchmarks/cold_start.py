"""The first call with an empty kernel cache, and whether later sizes, windows and prompts compile anything more."""

import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import harness
from attention_backends.backends import video_attention

CALLS = (
    ("first call: 21x45x80, window 3,3,3", (21, 45, 80), "3,3,3", 0),
    ("the same again", (21, 45, 80), "3,3,3", 0),
    ("a new size: 21x30x52", (21, 30, 52), "3,3,3", 0),
    ("31x22x40, 77 text tokens, window 1,*,*", (31, 22, 40), "1,*,*", 77),
    ("first call with auto windows: 21x45x80", (21, 45, 80), "auto", 0),
    ("auto windows at a new size: 21x30x52", (21, 30, 52), "auto", 0),
)


def rows(cache: Path) -> Iterator[list[str]]:
    known = 0
    for name, (t, h, w), windows, text in CALLS:
        qkv = harness.random_qkv(text + t * h * w, 40)
        seconds = harness.seconds_of(partial(video_attention, *qkv, (t, h, w), windows, before=text))
        compiled = len([*cache.glob("*/*.cubin"), *cache.glob("*/*.hsaco")])
        yield [name, f"{seconds:.2f}", str(compiled - known)]
        known = compiled


@torch.inference_mode()
def main() -> None:
    if not harness.ON_GPU:
        sys.exit("This benchmark needs a GPU: on a CPU nothing is compiled.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        harness.print_table(harness.describe_machine(), ("40 heads", "Seconds", "Kernels compiled"), rows(Path(cache)))


if __name__ == "__main__":
    main()
