"""The sparse methods by name, for every host."""

from typing import Any

from .adaptive.adaptive_run import AdaptiveRun
from .sliding_tile.tile_run import TileRun
from .sparse.method import SparseRun

SPARSE_RUNS: dict[str, type[SparseRun[Any]]] = {run.name: run for run in (TileRun, AdaptiveRun)}
