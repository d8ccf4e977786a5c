"""Launches the kernels that group a clip's queries. `torch_grouping` does the same more readably."""

import torch
from torch import Tensor

from ..kernels.adaptive_constants import SKETCH
from .clip_tables import Clip

WIDE_LEVELS = 4  # have so few nodes that each takes many warps


def measure_spread(clip: Clip, order: Tensor, by_place: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The covariance of queries within the groups of `order`, and the variance of their scores in either order."""
    from ..kernels import head_statistics

    parts = clip.width // head_statistics.COLUMNS.value
    covariances = clip.new(clip.heads, clip.width, clip.width, dtype=clip.adaptive.dense.q.dtype)
    spreads = clip.new(clip.heads, 2, parts)
    clip.launch(
        head_statistics.measure_spread, (clip.heads, 1 if by_place is None else 2, parts), warps=8,
        order=order, order_by_place=order if by_place is None else by_place, covariances=covariances, spreads=spreads,
    )  # fmt: skip
    return covariances, spreads


def group_clip(clip: Clip, by_place: Tensor, numbers: Tensor) -> Tensor:
    """Fills `numbers`, and returns the order that they stand for."""
    from ..kernels.head_statistics import find_bases
    from ..kernels.split_queries import halve_nodes, number_groups, sketch_queries

    heads, count = clip.heads, clip.query_count
    bases = clip.new(heads, clip.width, SKETCH, dtype=torch.float16)
    points = clip.new(heads, count, SKETCH, dtype=torch.float16)
    clip.launch(find_bases, (heads,), warps=8, bases=bases)
    clip.launch(sketch_queries, (heads * -(-count // clip.step),), bases=bases, points=points)

    order, spare = (clip.new(heads, count, dtype=torch.int32) for _ in range(2))
    positions = clip.new(heads, count, dtype=torch.uint8)
    levels = max(2, (clip.groups - 1).bit_length())  # any size uses both forms of the kernel, so none compiles later
    for level in range(levels):
        step, warps = (2048, 16) if level < min(WIDE_LEVELS, levels - 1) else (256, 1)
        clip.launch(
            halve_nodes, (1 << level, heads), warps,
            points=points, order=order, new_order=spare, positions=positions, level=level, STEP=step,
        )  # fmt: skip
        order, spare = spare, order

    _, spreads = measure_spread(clip, order, by_place)
    clip.launch(
        number_groups, (clip.groups, heads), 1, order=order, order_by_place=by_place, spreads=spreads, numbers=numbers
    )
    return order
