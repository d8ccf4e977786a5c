"""Error against density on real attention: `python benchmarks/fidelity.py VIDEO`. See docs/accuracy.md.

Needs `transformers` and `av`. The peer's row needs `comfy-kitchen`, and the 8-bit row needs `triton`.
"""
# ruff: noqa: E402

import argparse
import hashlib
import importlib.util
import os
import sys
from pathlib import Path

import torch
from torch import Tensor

from fidelity_capture import GRID_THW, LAYERS, MODEL, capture, read_clip

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when a kernel is defined
sys.path.append(str(Path(__file__).resolve().parents[1] / "scripts"))

import checkout

checkout.load_pack()

from attention_backends.backends.dense import make_call
from attention_backends.backends.sliding_tile.call import SparseCall
from attention_backends.backends.sliding_tile.geometry import Tiling, TokenLayout
from attention_backends.backends.sliding_tile.library import choose_windows, video_attention
from attention_backends.backends.sliding_tile.sampled_error import sampled_error
from attention_backends.backends.sliding_tile.triton_executor import attend_portable

LAYOUT = TokenLayout(GRID_THW)
FIXED_TILE = (4, 4, 4)
FIXED_WINDOWS = ((1, 3, 3), (3, 3, 3), (3, 3, 5), (3, 5, 5))
MAIN_DENSITY = 0.1875  # that of window 3,3,3 on FIXED_TILE
DENSITIES = (0.1, MAIN_DENSITY, 0.25, 0.5)
HEAD_STEP = 3  # every third head: 32 of the 96 that are captured


class Comparison:
    """The heads of one call, and their dense output in float32."""

    def __init__(self, qkv: Tensor, device: torch.device) -> None:
        exact = qkv[:, None].to(device).contiguous()
        self.dense = torch.nn.functional.scaled_dot_product_attention(exact[0], exact[1], exact[2])
        self.q, self.k, self.v = exact.half() if device.type == "cuda" else exact

    def error(self, output: Tensor) -> float:
        """The root mean square over heads of the relative L2 error."""
        squared = (output - self.dense).square().sum((2, 3)) / self.dense.square().sum((2, 3))
        return squared.mean().sqrt().item()

    def choose(self, density: float, far_tiles: str) -> SparseCall:
        tile, windows = choose_windows(self.q, self.k, self.v, GRID_THW, density=density, far_tiles=far_tiles)
        call = make_call(self.q, self.k, self.v)
        return SparseCall(call, Tiling(LAYOUT, tile), tuple(windows), far_tiles == "summarize")

    def attend(self, sparse: SparseCall) -> Tensor:
        tile, far_tiles = sparse.tiling.tile_thw, "summarize" if sparse.summarize else "drop"
        return video_attention(self.q, self.k, self.v, GRID_THW, sparse.windows, tile=tile, far_tiles=far_tiles)

    def report(self, method: str, sparse: SparseCall, output: Tensor) -> float:
        error = self.error(output)
        density = sum(map(sparse.tiling.density, sparse.windows)) / len(sparse.windows)
        sampled = sampled_error(sparse.dense, LAYOUT, output)
        tile = ",".join(map(str, sparse.tiling.tile_thw))
        print(f"| {method} | {tile} | {density:.4f} | {error:.3f} | {sampled:.3f} |", flush=True)
        return error

    def fixed(self, window: tuple[int, int, int]) -> float:
        call = make_call(self.q, self.k, self.v)
        sparse = SparseCall(call, Tiling(LAYOUT, FIXED_TILE), (window,) * self.q.shape[1], summarize=False)
        return self.report(f"window {','.join(map(str, window))}, drop", sparse, self.attend(sparse))

    def auto(self, density: float, far_tiles: str) -> float:
        sparse = self.choose(density, far_tiles)
        return self.report(f"auto, {far_tiles}", sparse, self.attend(sparse))

    def auto_8bit(self, density: float) -> float:
        """Straight to the portable kernel: the library uses 8 bits only on cards where they are faster."""
        chosen = self.choose(density, "summarize")
        call = make_call(self.q.half(), self.k.half(), self.v.half())
        output = attend_portable(SparseCall(call, chosen.tiling, chosen.windows, summarize=True, qk_8bit=True))
        return self.report("auto, summarize, qk_8bit", chosen, output)

    def sol_attn(self, density: float) -> float:
        """Head by head, as its CPU version holds all scores. Its band around the diagonal comes on top of `density`."""
        from comfy_kitchen import sol_attn

        heads = zip(*(x.transpose(1, 2).split(1, 2) for x in (self.q, self.k, self.v)), strict=True)
        outputs = [sol_attn(q.contiguous(), k.contiguous(), v.contiguous(), topk_ratio=density) for q, k, v in heads]
        error = self.error(torch.cat(outputs, 2).transpose(1, 2))
        print(f"| comfy-kitchen sol_attn, top-k | | {density:.4f} | {error:.3f} | |", flush=True)
        return error


def load_capture(video: Path, cache: Path | None, device: torch.device) -> Tensor:
    clip = read_clip(video)
    if cache is None:
        return capture(clip, device)
    saved = cache / f"{hashlib.sha256(video.read_bytes()).hexdigest()[:16]}.pt"
    if not saved.exists():
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(capture(clip, device), saved.with_suffix(".part"))
        saved.with_suffix(".part").replace(saved)
    return torch.load(saved, weights_only=True, mmap=True)


def is_installed(module: str, package: str, purpose: str) -> bool:
    found = importlib.util.find_spec(module) is not None
    if not found:
        print(f"{purpose} needs {package}: pip install {package}", file=sys.stderr)
    return found


def compare_methods(heads: Comparison, densities: list[float]) -> None:
    has_peer = is_installed("comfy_kitchen", "comfy-kitchen", "The peer's row")
    has_triton = is_installed("triton", "triton-windows" if os.name == "nt" else "triton", "The 8-bit row")
    print("| Method | Tile | Density | Error | Sampled error |\n|---|---|---|---|---|")
    fixed = {window: heads.fixed(window) for window in FIXED_WINDOWS}
    for density in densities:
        heads.auto(density, "drop")
    auto = {density: heads.auto(density, "summarize") for density in densities}
    peer = {density: heads.sol_attn(density) for density in densities if has_peer}
    if has_triton:
        heads.auto_8bit(MAIN_DENSITY)
    print(f"\nAt density {MAIN_DENSITY}, the error of auto with summaries is")
    print(f"  {auto[MAIN_DENSITY] / fixed[3, 3, 3]:.2f} times that of window 3,3,3")
    if has_peer:
        print(f"  {auto[MAIN_DENSITY] / peer[MAIN_DENSITY]:.2f} times that of sol_attn")


def compare_layers(captured: Tensor, device: torch.device) -> None:
    """As in a model, where only the heads of one layer share a budget."""
    for layer, qkv in zip(LAYERS, captured.unbind(1), strict=True):
        print(f"\nLayer {layer}\n\n| Method | Tile | Density | Error | Sampled error |\n|---|---|---|---|---|")
        heads = Comparison(qkv, device)
        heads.fixed((3, 3, 3))
        heads.auto(MAIN_DENSITY, "summarize")
        if is_installed("comfy_kitchen", "comfy-kitchen", "The peer's row"):
            heads.sol_attn(MAIN_DENSITY)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, help="any video of at least 64 frames")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the captured tensors (680 MB a video)")
    parser.add_argument("--quick", action="store_true", help=f"density {MAIN_DENSITY} only")
    parser.add_argument("--by-layer", action="store_true", help="one call for each layer, with all its 16 heads")
    options = parser.parse_args()
    if not all(is_installed(package, package, "The benchmark") for package in ("av", "transformers")):
        sys.exit(1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        captured = load_capture(options.video, options.cache, device)
    except ValueError as error:
        parser.error(str(error))
    print(f"{MODEL} on {options.video.name}, grid {'x'.join(map(str, GRID_THW))}, {device.type}\n")
    if options.by_layer:
        compare_layers(captured, device)
    else:
        heads = Comparison(captured.flatten(1, 2)[:, ::HEAD_STEP], device)
        compare_methods(heads, [MAIN_DENSITY] if options.quick else list(DENSITIES))


if __name__ == "__main__":
    main()
