"""Steps of a diffusers Wan pipeline, patched against stock: `python benchmarks/diffusers_step.py`.

The default is two random layers of Wan 14B's width, at 720p and 81 frames. Without a GPU, pass smaller sizes.
"""

import argparse
import itertools
import statistics
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch

import harness

# isort: split
from attention_backends.backends import apply

SPARSE_GAIN = 2.0
DENSE_COST = 0.02
TEXT_TOKENS, TEXT_WIDTH = 512, 4096
# max_error would turn the heads of random weights dense, since they attend to everything alike.
ADAPTIVE = {"start_percent": 0.0, "max_error": 0.0}


def wan_sizes(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--frames", type=int, default=81)
    parser.add_argument("--heads", type=int, default=40, help="of 128 channels each")
    return parser


def wan_transformer(heads: int, layers: int) -> Any:
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    with harness.DEVICE:
        model = WanTransformer3DModel(num_attention_heads=heads, ffn_dim=13824 * heads // 40, num_layers=layers)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):  # as from_pretrained leaves them
        stays_wide = not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules)
        tensor.data = tensor.to(harness.DEVICE, torch.float32 if stays_wide else harness.DTYPE)
    return model.eval()


def step_seconds(pipeline: Any, inputs: dict[str, Any], steps: int) -> list[float]:
    """From the end of one step to the end of the next, so the scheduler and the patch's bookkeeping count."""
    ends = []

    def note_end(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        if not tensors["latents"].isfinite().all():  # this also waits for the device
            sys.exit("The latent is not finite.")
        ends.append(time.perf_counter())
        return {}

    pipeline(**inputs, num_inference_steps=steps + 1, callback_on_step_end=note_end)
    return [later - earlier for earlier, later in itertools.pairwise(ends)]


def main() -> None:
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    parser = wan_sizes(__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="timed in each run, after one that is not")
    parser.add_argument("--min-tokens", type=int, default=8192)
    options = parser.parse_args()
    transformer = wan_transformer(options.heads, options.layers)
    pipeline = WanPipeline(None, None, None, FlowMatchEulerDiscreteScheduler(), transformer)
    pipeline.set_progress_bar_config(disable=True)
    inputs = {"width": options.width, "height": options.height, "num_frames": options.frames}
    text = torch.randn(1, TEXT_TOKENS, TEXT_WIDTH, device=harness.DEVICE, dtype=harness.DTYPE)
    inputs |= {"prompt_embeds": text, "guidance_scale": 1.0, "output_type": "latent"}
    sizes = {"min_tokens": options.min_tokens}
    left_dense = "adaptive_sparse", sizes | {"by_step": "1: sparse; 2-: dense", "eight_bit": False}
    # Stock and dense steps take turns, since a card slows down as it warms.
    runs: list[tuple[str, tuple[str, dict[str, Any]] | None]] = [
        ("stock", None),
        ("a step left dense", left_dense),
        ("adaptive_sparse", ("adaptive_sparse", sizes | ADAPTIVE)),
        ("a step left dense", left_dense),
        ("stock", None),
    ]
    seconds: dict[str, list[float]] = {}
    reports = {}
    for name, choice in runs:
        with apply(pipeline, choice[0], strict=True, **choice[1]) if choice else nullcontext() as patch:
            seconds.setdefault(name, []).extend(step_seconds(pipeline, inputs, options.steps))
        if patch is not None:
            reports[name] = patch.report()
        print(f"{name}: {', '.join(f'{1000 * each:.1f}' for each in seconds[name])} ms", flush=True)

    step = {name: statistics.median(each) for name, each in seconds.items()}
    harness.print_table(
        f"{harness.describe_machine()}. Wan in diffusers, {options.layers} layers of {options.heads} heads, "
        f"{options.width}x{options.height}, {options.frames} frames, one prompt",
        ("", "ms a step", "times stock"),
        ((name, f"{1000 * each:.1f}", f"{step['stock'] / each:.2f}") for name, each in step.items()),
    )
    gain, cost = step["stock"] / step["adaptive_sparse"], step["a step left dense"] / step["stock"] - 1
    print(f"\nAn adaptive step is {gain:.2f} times the stock step. At least {SPARSE_GAIN:g}: {gain >= SPARSE_GAIN}")
    print(f"The patch adds {cost:+.1%} to a step that it leaves dense. Under {DENSE_COST:.0%}: {cost < DENSE_COST}")
    for name, report in reports.items():
        print(f"\n{name}\n{report}")


if __name__ == "__main__":
    main()
