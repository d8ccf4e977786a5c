"""One rank's share of a Ulysses layer, timed on one card: `python benchmarks/rank_share.py`.

A rank attends with its share of the heads over all tokens, and runs the rest of the layer on its share of the tokens.
The gain on several cards is computed from those times and the bytes exchanged. Nothing here runs on several cards.
"""

import math
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import harness
from diffusers_step import TEXT_TOKENS, wan_sizes, wan_transformer

# isort: split
from attention_backends.backends import adaptive_attention

CARDS = (1, 2, 4, 8)
TOLERANCE = 0.2
BURST_SECONDS = 0.1
# Assumed, in one direction, for an all-to-all: about two thirds of each link's rating.
GIGABYTES_PER_SECOND = {"NVLink": 300, "PCIe 5": 40}
EXCHANGED_TENSORS = 4  # q, k and v go out, and the output comes back


def attention_ms(grid: tuple[int, int, int], heads: int, density: float) -> tuple[dict[int, float], float]:
    """Adaptive attention by the number of cards, and dense attention on one."""
    qkv = harness.local_qkv(grid, heads)
    contenders: dict[str, harness.Contender] = {}
    for cards in CARDS:  # stored as the exchange leaves them
        share = (x[:, : heads // cards].transpose(1, 2).contiguous().transpose(1, 2) for x in qkv)
        contenders[str(cards)] = partial(adaptive_attention, *share, density=density, grid=grid)
    ms = harness.time_together(contenders | {"dense": partial(scaled_dot_product_attention, *qkv)}, BURST_SECONDS)
    return {cards: ms[str(cards)] for cards in CARDS}, ms["dense"]


def rest_of_layer_ms(tokens: int, heads: int) -> dict[int, float]:
    """A block of diffusers' Wan, with its self-attention's product left out."""
    (block,) = wan_transformer(heads, layers=1).blocks

    class NoSelfAttention(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func is scaled_dot_product_attention and kwargs["key"].shape == kwargs["query"].shape:
                return kwargs["value"]
            return func(*args, **kwargs)

    randn = partial(torch.randn, device=harness.DEVICE, dtype=harness.DTYPE)
    width = heads * harness.HEAD_DIM
    text, time = randn(1, TEXT_TOKENS, width), randn(1, 6, width)
    contenders: dict[str, harness.Contender] = {}
    for cards in CARDS:
        own = math.ceil(tokens / cards)
        rope = randn(2, 1, own, 1, harness.HEAD_DIM).float().unbind()
        contenders[str(cards)] = partial(block, randn(1, own, width), text, time, rope)
    with torch.no_grad(), NoSelfAttention():
        ms = harness.time_together(contenders, BURST_SECONDS)
    return {cards: ms[str(cards)] for cards in CARDS}


def main() -> None:
    parser = wan_sizes(__doc__)
    parser.add_argument("--density", type=float, default=0.1)
    options = parser.parse_args()
    heads, grid = options.heads, ((options.frames - 1) // 4 + 1, options.height // 16, options.width // 16)
    if heads % max(CARDS):
        parser.error(f"--heads must be a multiple of {max(CARDS)}")
    tokens = math.prod(grid)
    sparse, dense = attention_ms(grid, heads, options.density)
    excess = {cards: sparse[cards] * cards / sparse[1] - 1 for cards in CARDS}
    harness.print_table(
        f"{harness.describe_machine()}. Measured: adaptive attention over {tokens:,} tokens at density "
        f"{options.density:g}. Dense SDPA with all heads takes {dense:.1f} ms",
        ("heads", "ms", "against proportional"),
        ((str(heads // cards), f"{sparse[cards]:.2f}", f"{excess[cards]:+.1%}") for cards in CARDS),
    )
    print(f"\nEvery share is within {TOLERANCE:.0%} of proportional: {max(map(abs, excess.values())) <= TOLERANCE}")

    rest = rest_of_layer_ms(tokens, heads)
    tensor_bytes = tokens * heads * harness.HEAD_DIM * harness.DTYPE.itemsize
    rows = []
    for cards in CARDS:
        sent = EXCHANGED_TENSORS * tensor_bytes / cards * (cards - 1) / cards
        layer = [sparse[cards] + rest[cards] + sent / speed / 1e6 for speed in GIGABYTES_PER_SECOND.values()]
        gains = (f"{(sparse[1] + rest[1]) / ms:.2f} / {(dense + rest[1]) / ms:.2f}" for ms in layer)
        rows.append((str(cards), f"{sparse[cards]:.1f}", f"{rest[cards]:.1f}", f"{sent / 1e6:.0f}", *gains))
    links = (f"computed gain, {name} at {speed} GB/s" for name, speed in GIGABYTES_PER_SECOND.items())
    harness.print_table(
        "One Wan layer. Gains are COMPUTED, against one card sparse / one card dense, with assumed link speeds, no "
        "overlap, and no time for the exchange's own copies",
        ("cards", "attention, ms", "rest, ms", "MB sent by each", *links),
        rows,
    )


if __name__ == "__main__":
    main()
