"""The PyTorch executor's plan: boxes of queries that see one box of keys, batched by shape."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from .geometry import Thw, Tiling, window_starts
from .plan import CACHED_WINDOWS, QueryGroups


@dataclass(frozen=True)
class Boxes:
    """Boxes of one shape, as numbers of grid tokens in raster order: a box is its corner plus a common pattern."""

    corners: Tensor  # (boxes, 1)
    frames: Tensor  # the pattern is every frame offset plus every offset within a frame
    within_frame: Tensor

    @property
    def tokens(self) -> int:
        return len(self.frames) * len(self.within_frame)

    def indices(self) -> Tensor:
        """(boxes, tokens). Made when needed: kept for every window, these would take gigabytes."""
        return ((self.corners + self.frames)[:, :, None] + self.within_frame).flatten(1)


@dataclass(frozen=True)
class BoxBatch:
    queries: Boxes
    keys: Boxes
    far_summaries: Tensor | None  # (boxes, summaries)


def _axis_spans(size: int, step: int, extent: int) -> list[list[tuple[int, range, range]]]:
    """Number, query span and key span of each group on one axis, in lists of equal lengths."""
    starts = window_starts(-(-size // step), extent).tolist()
    by_lengths = defaultdict(list)
    for start in range(starts[-1] + 1):
        first = starts.index(start)
        queries = range(first * step, min(size, (first + starts.count(start)) * step))
        keys = range(start * step, min(size, (start + extent) * step))
        by_lengths[len(queries), len(keys)].append((start, queries, keys))
    return list(by_lengths.values())


def _boxes(grid_thw: Thw, spans: list[tuple[range, ...]], device: torch.device) -> Boxes:
    _, height, width = grid_thw
    corners = torch.tensor([[(t.start * height + h.start) * width + w.start] for t, h, w in spans])
    t, h, w = (torch.arange(len(span)) for span in spans[0])
    return Boxes(corners.to(device), (t * height * width).to(device), (h[:, None] * width + w).flatten().to(device))


@lru_cache(CACHED_WINDOWS)
def box_batches(tiling: Tiling, extent: Thw, summarize: bool, device: torch.device) -> tuple[BoxBatch, ...]:
    grid_thw = tiling.layout.grid_thw
    far = None
    if summarize and extent != tiling.tiles_thw:
        groups_thw = (tiles - size + 1 for tiles, size in zip(tiling.tiles_thw, extent, strict=True))
        far = QueryGroups.of(tiling, extent).far_summaries().view(*groups_thw, -1)
    batches = []
    for axes in itertools.product(*map(_axis_spans, grid_thw, tiling.tile_thw, extent)):
        numbers, queries, keys = zip(*(zip(*box, strict=True) for box in itertools.product(*axes)), strict=True)
        far_here = None if far is None else far[torch.tensor(numbers).unbind(1)].to(device)
        batches.append(
            BoxBatch(_boxes(grid_thw, list(queries), device), _boxes(grid_thw, list(keys), device), far_here)
        )
    return tuple(batches)
