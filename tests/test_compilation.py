"""Compiling for cards that are not here. Each test has its own process, as Triton's interpreter must be off."""

import os
import subprocess
import sys

import pytest

from checkout import ROOT

pytest.importorskip("triton")

EVERY_SIZE_AND_WINDOW = """
import itertools
from compile_kernels import *

compiled, counts = compile_instead_of_launching("gfx1100"), []
launch = architecture_for("gfx1100").launches_for(64)[0]
grids, windows = [(4, 32, 32), (5, 26, 32), (1, 50, 100)], [(3, 3, 3), (1, 1, 99)]
for grid, text, window, summarize, heads in itertools.product(grids, [0, 20, 77], windows, [False, True], [1, 3]):
    sequence = TokenSequence(grid, before=text)
    x = torch.zeros(2, sequence.tokens, heads, 64, dtype=torch.float16).transpose(1, 2)
    call = Call(x, x, x, 0.1, x.new_zeros(2, 1, 1, sequence.tokens) if text == 77 else None)
    sparse = TileCall(call, Tiling(sequence, (6, 8, 8)), (window,) * heads, summarize)
    triton_executor.attend_portable_with(sparse, launch)
    triton_backends.attend_with(replace(call, mask=None), None, launch)
    counts.append(len({kernel.hash for kernel in compiled}))
print(counts[0], counts[-1])
"""


def output_of(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT / "scripts", env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(("target", "dim"), [("sm_89", "128"), ("gfx1100", "128"), ("sm_90", "64")])
def test_launch_settings_fit_their_target_and_use_its_matrix_units(target, dim):
    lines = output_of("compile_kernels.py", target, "--dims", dim, "--dtypes", "bfloat16").splitlines()
    assert len(lines) >= 5
    assert all(line.startswith("ok") and "matrix instructions" in line for line in lines)


def test_new_sizes_windows_and_prompts_compile_nothing():
    assert output_of("-c", EVERY_SIZE_AND_WINDOW).split() == ["3", "3"]  # pack, tiles and dense
