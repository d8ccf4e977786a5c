"""The settings of sliding tiles, as plain data."""

from dataclasses import dataclass, field

from ..sparse.model_call import ModelSize
from ..sparse.sparse_settings import SparseSettings
from .geometry import PUBLISHED_TILE, Thw
from .strategy import Strategy
from .tile_fit import fit_tile
from .windows import WindowSpec


@dataclass(frozen=True, kw_only=True)
class TileSettings(SparseSettings):
    density: float = 0.25
    windows: WindowSpec = field(default_factory=WindowSpec)
    text_length: int = -1
    tile: Thw | None = None
    summarize: bool = True
    qk_8bit: bool = False
    strategy: Strategy | None = None

    @property
    def window_source(self) -> str:
        return "strategy" if self.strategy is not None else "auto" if self.windows.is_auto else "typed"

    def tile_for(self, grid_thw: Thw) -> Thw:
        return self.tile or (fit_tile(grid_thw) if self.window_source == "auto" else PUBLISHED_TILE)

    def check_fit(self, model: ModelSize) -> None:
        if not model.is_known_video:  # it runs dense, and the report says why
            return
        strategy = self.strategy
        if strategy is not None and (strategy.layers, strategy.heads) != (model.layers, model.heads):
            raise ValueError(
                f"The strategy is for {strategy.layers} layers of {strategy.heads} heads, and this "
                f"{model.name} has {model.layers} layers of {model.heads} heads. "
                "Load a strategy made for this model, or unlink it and set windows to auto."
            )
        if self.window_source == "typed":
            self.windows.for_heads(model.heads)
        super().check_fit(model)
