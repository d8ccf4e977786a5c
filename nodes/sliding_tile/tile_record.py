"""The sliding-tile part of a report: grids, density and windows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...backends.sliding_tile.geometry import Thw, Tiling
from ...backends.sliding_tile.windows import format_windows
from ...backends.sparse.report import Fact, counted
from .tile_settings import TileSettings


@dataclass(frozen=True)
class LayerWindows:
    tiling: Tiling
    step: int  # at which they were chosen, or last looked up
    windows: tuple[Thw, ...]


class TileRecord:
    def __init__(self, settings: TileSettings) -> None:
        self.settings = settings
        self.videos: set[tuple[Thw, int]] = set()  # the grid and heads of each model call, sparse or not
        self.windows: defaultdict[Thw, dict[int, LayerWindows]] = defaultdict(dict)  # the latest, by grid and layer
        self.strategy_rows: dict[int, int] = {}  # by step
        self.hidden_text: set[int] = set()
        self.model_has_no_text = False
        self._window_densities: dict[tuple[Thw, Thw], float] = {}  # by grid and window

    def add_windows(self, layer: int, used: LayerWindows, *, positive: bool) -> float:
        """Returns their density. The windows of the positive prompt are the ones shown."""
        grid = used.tiling.sequence.grid_thw
        for window in used.windows:
            if (grid, window) not in self._window_densities:
                self._window_densities[grid, window] = used.tiling.density(window)
        if positive or layer not in self.windows[grid]:
            self.windows[grid][layer] = used
        return fmean(self._window_densities[grid, window] for window in used.windows)

    def text_facts(self) -> list[Fact]:
        if self.hidden_text:
            fewest, most = min(self.hidden_text), max(self.hidden_text)
            hidden = counted(most, "text token") if fewest == most else f"{fewest} to {most} text tokens"
            return [Fact("", f"text_length {self.settings.text_length} hid {hidden}")]
        if self.model_has_no_text:
            return [Fact("text_length did nothing", "this model has no text in its video self-attention.")]
        if self.settings.text_length >= 0:
            return [Fact("text_length did nothing", "no call was recognised as video self-attention.")]
        return []

    def density_facts(self, densities: Sequence[float]) -> list[Fact]:
        facts = []
        for grid, layers in self.windows.items():
            tiling = next(iter(layers.values())).tiling
            facts.append(
                Fact("Grid", f"{_by(grid)} tokens, {_by(tiling.tiles_thw)} tiles of {_typed(tiling.tile_thw)}")
            )
        far_tiles = "summarized" if self.settings.summarize else "dropped"
        return [*facts, Fact("Density", f"{fmean(densities):.3f}, far tiles {far_tiles}")]

    def window_facts(self, errors: Mapping[int, float], total_steps: int) -> list[Fact]:
        """Those of the layer with the worst error."""
        shown = self._shown_layers()
        layer = max(shown, key=lambda layer: errors.get(layer, 0.0))
        used = shown[layer]
        topic = (
            f"Windows ({self.settings.window_source}) of layer {layer} at step {used.step}, "
            f"tile {_typed(used.tiling.tile_thw)}"
        )
        return [Fact(topic, format_windows(used.windows, used.tiling)), *self._strategy_facts(total_steps, used.tiling)]

    def picture(self, densities: Sequence[float], error: float | None) -> dict[str, Any]:
        """What the settings node draws after a run. With no sparse call it has no layers, but still the real grid."""
        settings = self.settings
        picture = {"settings_node": settings.node_id, "source": settings.window_source, "budget": settings.density}
        if not densities:
            grid, heads = max(self.videos, key=lambda video: math.prod(video[0]), default=(None, 0))
            return picture | {"grid": grid, "tile": None, "heads": heads, "density": 1.0, "error": None, "layers": []}
        shown = self._shown_layers()
        first = next(iter(shown.values()))
        return picture | {
            "grid": first.tiling.sequence.grid_thw,
            "tile": first.tiling.tile_thw,
            "heads": len(first.windows),
            "density": fmean(densities),
            "error": error,
            "layers": [
                {"layer": layer, "step": used.step, "windows": list(map(used.tiling.extent, used.windows))}
                for layer, used in sorted(shown.items())
            ],
        }

    def _shown_layers(self) -> dict[int, LayerWindows]:
        """Context windows and areas make several grids in one run: the largest stands for them."""
        return self.windows[max(self.windows, key=math.prod)]

    def _strategy_facts(self, total_steps: int, tiling: Tiling) -> list[Fact]:
        strategy, findings = self.settings.strategy, []
        if strategy is None:
            return []
        if total_steps != strategy.steps or any(row != step - 1 for step, row in self.strategy_rows.items()):
            rows = ", ".join(str(row) for _, row in sorted(self.strategy_rows.items()))
            findings.append(f"its {strategy.steps} steps were mapped by progress; rows used: {rows}")
        if tiling.tiles_thw != strategy.canvas_tiles:
            findings.append(f"its {_by(strategy.canvas_tiles)} tiles were mapped to {_by(tiling.tiles_thw)}")
        return [Fact("Strategy", finding) for finding in findings]


def _by(sizes: Thw) -> str:
    return "x".join(map(str, sizes))


def _typed(sizes: Thw) -> str:
    return ",".join(map(str, sizes))
