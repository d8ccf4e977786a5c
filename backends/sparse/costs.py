"""Whether a sparse call would lose to dense attention, by a fixed rule. Nothing is timed, so a seed repeats.

Costs were measured on an H100 with bfloat16 heads of 128. Work on the GPU is kept as a share of the time of 16-bit
dense attention, which carries over to other cards. Launches take the same time on all.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..contract import Call
from ..kernels.launch_settings import architecture_of, target_of
from .executor_choice import Executor


class Card(NamedTuple):
    """The rate of the best 16-bit dense attention, and how many times as fast each 8-bit one is."""

    tflops: float
    kitchen: float = 1.0
    sage_1: float = 1.0  # our 8-bit kernels count as this one, whose scheme they have
    sage_2: float = 1.0
    lead_over_flash: float = 1.0  # of PyTorch's best kernel. Its flash kernel sets the pace of the plain executors


# The RTX 3090, 4090 and 5090, from SageAttention's published rates. Nothing is published for comfy-kitchen: its
# instructions allow 4, and it counts as SageAttention 2++, which has the same ceiling.
CARDS = {
    "sm_86": Card(68, 3.0, 2.0, 2.0),
    "sm_89": Card(164, 3.0, 2.0, 3.0),
    "sm_120": Card(214, 3.0, 2.2, 3.0),
    "sm_90": Card(650, kitchen=470 / 650, lead_over_flash=8.2 / 5.1),
    "sm_100": Card(650, lead_over_flash=8.2 / 5.1),  # at least Hopper's
}
OTHER_CARD = Card(68)  # a low rate favours the method that the user chose
FLOAT32_SLOWDOWN = 4  # assumed, since such calls miss the fast kernels
LOWEST_ADVISED_DENSITY = 0.03  # below it the error is too high to recommend


@dataclass(frozen=True)
class Cost:
    per_density: float  # share of the dense time at density 1
    planning: float = 0.0  # share at any density
    keys_per_query: float = 0.0  # preparing a query takes as long as attending to so many keys
    fixed_seconds: float = 0.0
    launch_seconds: float = 0.0  # of the CPU, beside which the GPU works
    launch_seconds_per_head: float = 0.0


class Costs(NamedTuple):
    hopper: Cost
    portable: Cost
    plain: Cost


ADAPTIVE = Costs(
    # Grouping takes 1.3 ns for each query of a head, the draw 0.023 ps for each pair. Dense takes 0.79 ps for a pair.
    hopper=Cost(1.0, 0.03, 1650, 0.45e-3, 2e-3),
    portable=Cost(650 / 490, 0.03, 1650, 0.45e-3, 2e-3),
    # A head of 75,600 tokens takes 2 ms, and 3 more for each 0.1 of density. The flash kernel takes 8.2.
    plain=Cost(30 / 8.2, 2 / 8.2, launch_seconds_per_head=2e-3),
)
# From the TFLOP/s in docs/performance.md, which include planning. The fixed time is borrowed from above.
TILES = Costs(
    hopper=Cost(650 / 576, fixed_seconds=0.45e-3),
    portable=Cost(650 / 499, fixed_seconds=0.45e-3),
    plain=Cost(358 / 240, fixed_seconds=0.45e-3),
)


class Rival(NamedTuple):
    """The dense attention that a sparse call replaces."""

    name: str = "dense attention"
    speed: float = 1.0  # as in `Card`


def card_of(device: torch.device) -> Card | None:
    """None for a device that is no GPU, where nothing here applies."""
    if device.type != "cuda":
        return None
    targets, target = architecture_of(device).targets, target_of(device)
    return CARDS.get(target if target in targets else next(iter(targets), ""), OTHER_CARD)


def break_even_density(cost: Cost, card: Card, call: Call, rival_speed: float, kernel_speed: float = 1.0) -> float:
    """Above it the call loses. It is worked out for one clip, so that batching never changes what runs."""
    _, heads, queries, dim = call.q.shape
    keys, rate = call.k.shape[2], card.tflops * 1e12 / (FLOAT32_SLOWDOWN if call.q.itemsize > 2 else 1)
    dense_seconds = 4 * heads * queries * keys * dim / rate
    if cost.launch_seconds + heads * cost.launch_seconds_per_head >= dense_seconds / rival_speed:
        return 0.0
    overhead = cost.fixed_seconds / dense_seconds + cost.keys_per_query / keys + cost.planning
    return max(0.0, (1 / rival_speed - overhead) * kernel_speed / cost.per_density)


def why_slower(
    costs: Costs, executor: Executor[Any, Any], card: Card, call: Call, density: float, rival: Rival
) -> str | None:
    """The cause and the remedy, if the executor would lose. `density` counts all pairs of the call."""
    if is_plain := "plain PyTorch" in executor.name:
        limit = break_even_density(costs.plain, card, call, rival.speed * card.lead_over_flash)
    else:
        cost = costs.hopper if "Hopper" in executor.name else costs.portable
        limit = break_even_density(cost, card, call, rival.speed, card.sage_1 if "8-bit" in executor.name else 1.0)
    if density <= limit:
        return None
    slower = f"it is expected to be slower than {rival.name}"
    lower = f"Lower the density: it gains below {math.floor(limit * 100) / 100:g} of all pairs."
    can_lower = limit >= LOWEST_ADVISED_DENSITY
    limit_with_triton = break_even_density(costs.portable, card, call, rival.speed)
    if is_plain and executor.note and limit_with_triton >= (density if can_lower else LOWEST_ADVISED_DENSITY):
        other = lower if can_lower else "Until then, use a dense backend."
        return f"without its Triton kernels {slower}. {executor.note.rstrip('.')}. {other}"
    if can_lower:
        return f"at this density {slower}. {lower}"
    return f"with only {call.k.shape[2]:,} keys {slower}. Use a dense backend at this size, or a higher min_tokens."
