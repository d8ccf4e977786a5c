"""The sliding-tile part of a report: steps, density, sampled error and windows."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ...backends.sliding_tile.geometry import Thw, Tiling
from ...backends.sliding_tile.windows import format_windows
from ..report import counted
from .tile_settings import Settings


@dataclass(frozen=True)
class LayerWindows:
    tiling: Tiling
    step: int  # at which they were chosen, or last looked up
    windows: tuple[Thw, ...]


class SparseRecord:
    """Holds no tensor on a device. Several threads may write to it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.videos: set[tuple[Thw, int]] = set()  # the grid and heads of each model call, sparse or not
        self.steps: set[int] = set()
        self.densities: list[float] = []
        self.errors: defaultdict[int, list[float]] = defaultdict(list)  # by layer
        self.windows: defaultdict[Thw, dict[int, LayerWindows]] = defaultdict(dict)  # the latest, by grid and layer
        self.strategy_rows: dict[int, int] = {}  # by step
        self.hidden_text: set[int] = set()
        self._window_densities: dict[tuple[Thw, Thw], float] = {}  # by grid and window
        self._lock = threading.Lock()

    def add_windows(self, step: int, layer: int, used: LayerWindows, *, positive: bool) -> None:
        """The windows of the positive prompt are the ones shown."""
        grid = used.tiling.sequence.grid_thw
        with self._lock:
            for window in used.windows:
                if (grid, window) not in self._window_densities:
                    self._window_densities[grid, window] = used.tiling.density(window)
            self.densities.append(fmean(self._window_densities[grid, window] for window in used.windows))
            self.steps.add(step)
            if positive or layer not in self.windows[grid]:
                self.windows[grid][layer] = used

    def add_errors(self, errors: Iterable[tuple[int, float]]) -> None:
        with self._lock:
            for layer, error in errors:
                self.errors[layer].append(error)

    def lines(self, total_steps: int) -> list[str]:
        lines = []
        if self.hidden_text:
            fewest, most = min(self.hidden_text), max(self.hidden_text)
            hidden = counted(most, "text token") if fewest == most else f"{fewest} to {most} text tokens"
            lines.append(f"text_length {self.settings.text_length} hid {hidden}")
        if not self.steps:
            return [*lines, f"Sparse steps: 0 of {total_steps}"]
        lines.append(f"Sparse steps: {len(self.steps)} of {total_steps}, from {min(self.steps)} to {max(self.steps)}")
        for grid, layers in self.windows.items():
            tiling = next(iter(layers.values())).tiling
            lines.append(f"Grid: {_by(grid)} tokens, {_by(tiling.tiles_thw)} tiles of {_typed(tiling.tile_thw)}")
        far_tiles = "summarized" if self.settings.summarize else "dropped"
        lines.append(f"Density: {fmean(self.densities):.3f}, far tiles {far_tiles}")
        errors = self._layer_errors()
        if errors:
            worst = max(errors, key=errors.__getitem__)
            lines.append(f"Sampled error: mean {fmean(errors.values()):.3f}, worst {errors[worst]:.3f} (layer {worst})")
        shown = self._shown_layers()
        layer = max(shown, key=lambda layer: errors.get(layer, 0.0))
        used = shown[layer]
        lines.append(
            f"Windows ({self.settings.window_source}) of layer {layer} at step {used.step}, "
            f"tile {_typed(used.tiling.tile_thw)}: {format_windows(used.windows, used.tiling)}"
        )
        return lines + self._strategy_lines(total_steps, used.tiling)

    def picture(self) -> dict[str, Any]:
        """What the settings node draws after a run. With no sparse call it has no layers, but still the real grid."""
        settings = self.settings
        picture = {"settings_node": settings.node_id, "source": settings.window_source, "budget": settings.density}
        if not self.steps:
            grid, heads = max(self.videos, key=lambda video: math.prod(video[0]), default=(None, 0))
            return picture | {"grid": grid, "tile": None, "heads": heads, "density": 1.0, "error": None, "layers": []}
        shown = self._shown_layers()
        first = next(iter(shown.values()))
        error = fmean(self._layer_errors().values() or [math.nan])
        return picture | {
            "grid": first.tiling.sequence.grid_thw,
            "tile": first.tiling.tile_thw,
            "heads": len(first.windows),
            "density": fmean(self.densities),
            "error": error if math.isfinite(error) else None,
            "layers": [
                {"layer": layer, "step": used.step, "windows": list(map(used.tiling.extent, used.windows))}
                for layer, used in sorted(shown.items())
            ],
        }

    def _layer_errors(self) -> dict[int, float]:
        return {layer: fmean(errors) for layer, errors in self.errors.items()}

    def _shown_layers(self) -> dict[int, LayerWindows]:
        """Context windows and areas make several grids in one run: the largest stands for them."""
        return self.windows[max(self.windows, key=math.prod)]

    def _strategy_lines(self, total_steps: int, tiling: Tiling) -> list[str]:
        strategy, lines = self.settings.strategy, []
        if strategy is None:
            return []
        if total_steps != strategy.steps or any(row != step - 1 for step, row in self.strategy_rows.items()):
            rows = ", ".join(str(row) for _, row in sorted(self.strategy_rows.items()))
            lines.append(f"Strategy: its {strategy.steps} steps were mapped by progress; rows used: {rows}")
        if tiling.tiles_thw != strategy.canvas_tiles:
            lines.append(f"Strategy: its {_by(strategy.canvas_tiles)} tiles were mapped to {_by(tiling.tiles_thw)}")
        return lines


def _by(sizes: Thw) -> str:
    return "x".join(map(str, sizes))


def _typed(sizes: Thw) -> str:
    return ",".join(map(str, sizes))
