"""The "Sliding Tile Settings" node, and the plain data that it makes."""

from dataclasses import dataclass, field
from typing import Any

from ...backends.sliding_tile.geometry import PUBLISHED_TILE, Thw
from ...backends.sliding_tile.selection import check_density
from ...backends.sliding_tile.strategy import Strategy
from ...backends.sliding_tile.tile_fit import fit_tile
from ...backends.sliding_tile.windows import WindowSpec, parse_layers, parse_tile, parse_windows
from ..routing.families import VideoModel
from .strategy_loader import STRATEGY_TYPE

SETTINGS_TYPE = "SLIDING_TILE_SETTINGS"
MAX_TEXT_LENGTH = 65536


@dataclass(frozen=True)
class Settings:
    windows: WindowSpec = field(default_factory=WindowSpec)
    text_length: int = -1
    density: float = 0.25
    start_percent: float = 0.2
    end_percent: float = 1.0
    tile: Thw | None = None
    summarize: bool = True
    dense_layers: frozenset[int] = frozenset()
    min_tokens: int = 8192
    qk_8bit: bool = False
    strategy: Strategy | None = None
    node_id: str | None = None

    @property
    def window_source(self) -> str:
        return "strategy" if self.strategy is not None else "auto" if self.windows.is_auto else "typed"

    def tile_for(self, grid_thw: Thw) -> Thw:
        return self.tile or (fit_tile(grid_thw) if self.window_source == "auto" else PUBLISHED_TILE)

    def check_fit(self, model: VideoModel) -> None:
        """Raises ValueError if these settings were made for another model."""
        strategy = self.strategy
        if strategy is not None and (strategy.layers, strategy.heads) != (model.layers, model.heads):
            raise ValueError(
                f"The strategy is for {strategy.layers} layers of {strategy.heads} heads, and this "
                f"{model.family.name} has {model.layers} layers of {model.heads} heads. "
                "Load a strategy made for this model, or unlink it and set windows to auto."
            )
        if self.window_source == "typed":
            self.windows.for_heads(model.heads)
        if (highest := max(self.dense_layers, default=0)) >= model.layers:
            raise ValueError(
                f"dense_layers: this {model.family.name} has {model.layers} layers, so there is no layer {highest}. "
                f"Type layers from 0 to {model.layers - 1}."
            )


def _check_text_length(text_length: int) -> int:
    if not -1 <= text_length <= MAX_TEXT_LENGTH:
        raise ValueError(
            f"text_length: {text_length} is not a number of text tokens. "
            f"Type 0 to {MAX_TEXT_LENGTH}, or -1 to follow the model's own mask."
        )
    return text_length


def _input(kind: str | list[str], default: Any, tooltip: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    return kind, {"default": default, "tooltip": tooltip, **options}


class SlidingTileSettings:
    CATEGORY = "model/patch"
    DESCRIPTION = "Windows and schedule for an Attention Backend node that is set to sliding_tile."
    SEARCH_ALIASES = ("STA", "sparse attention", "attention windows")
    RETURN_TYPES = (SETTINGS_TYPE,)
    RETURN_NAMES = ("settings",)
    OUTPUT_TOOLTIPS = ("Link to the settings input of Attention Backend.",)
    FUNCTION = "make_settings"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        share = {"min": 0.0, "max": 1.0, "step": 0.01}
        required = {
            "windows": _input(
                "STRING",
                "auto",
                "What each head sees, in tiles: time, height, width. auto chooses while sampling. 3,3,3 sets every "
                "head. For one window per head, split by ; or by lines, or number them: '0-11: 3,3,3' and "
                "'rest: 1,*,*'. * is the whole axis, dense the whole video.",
                multiline=True,
            ),
            "text_length": _input(
                "INT",
                Settings.text_length,
                "At most this many text tokens are keys in joint text and video attention, in dense steps too. "
                "-1 follows the model's own mask.",
                min=-1,
                max=MAX_TEXT_LENGTH,
            ),
            "density": _input(
                "FLOAT",
                Settings.density,
                "For auto windows: the share of video attention computed exactly. Lower is faster, higher is closer "
                "to dense attention.",
                **share | {"min": 0.01},
            ),
            "start_percent": _input(
                "FLOAT",
                Settings.start_percent,
                "Steps before this point of the schedule stay dense. The early steps decide the composition.",
                **share,
            ),
            "end_percent": _input(
                "FLOAT", Settings.end_percent, "Steps from this point of the schedule on are dense again.", **share
            ),
            "tile": _input(
                "STRING",
                "auto",
                "Tokens per tile as time,height,width. auto is 6,8,8 for typed windows and strategies, and is fitted "
                "to the video for auto windows.",
                advanced=True,
            ),
            "far_tiles": _input(
                ["summarize", "drop"],
                "summarize",
                "summarize: tiles outside the window still count, through pooled keys and values. drop: they count "
                "for nothing, as in the published method.",
                advanced=True,
            ),
            "dense_layers": _input(
                "STRING",
                "",
                "Layers that stay dense, such as 0, 38-39. They count from 0, double blocks before single blocks.",
                advanced=True,
            ),
            "min_tokens": _input(
                "INT", Settings.min_tokens, "Shorter sequences stay dense.", min=0, max=1 << 24, advanced=True
            ),
            "qk_8bit": _input(
                "BOOLEAN",
                Settings.qk_8bit,
                "Allow scores from 8-bit queries and keys, on cards where that is faster. Slightly less exact.",
                advanced=True,
            ),
        }
        strategy = {"tooltip": "Windows from Load Sliding Tile Strategy. They replace windows.", "advanced": True}
        return {
            "required": required,
            "optional": {"strategy": (STRATEGY_TYPE, strategy)},
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    @classmethod
    def VALIDATE_INPUTS(
        cls,
        windows: str | None = None,
        text_length: int | None = None,
        tile: str | None = None,
        dense_layers: str | None = None,
    ) -> bool | str:
        """Runs when the workflow is queued. A linked input has no value yet, and is checked in `make_settings`."""
        try:
            parse_windows(windows or "")
            _check_text_length(text_length or 0)
            parse_tile(tile or "")
            parse_layers(dense_layers or "")
        except ValueError as error:
            return str(error)
        return True

    def make_settings(
        self,
        windows: str = "auto",
        text_length: int = Settings.text_length,
        density: float = Settings.density,
        start_percent: float = Settings.start_percent,
        end_percent: float = Settings.end_percent,
        tile: str = "auto",
        far_tiles: str = "summarize",
        dense_layers: str = "",
        min_tokens: int = Settings.min_tokens,
        qk_8bit: bool = Settings.qk_8bit,
        strategy: Strategy | None = None,
        unique_id: str | None = None,
    ) -> tuple[Settings]:
        if not 0 <= start_percent <= end_percent <= 1:
            raise ValueError(
                f"start_percent {start_percent} and end_percent {end_percent} are no part of the schedule. "
                "Type two numbers from 0 to 1 with the start first, such as 0.2 and 1.0."
            )
        settings = Settings(
            windows=parse_windows(windows),
            text_length=_check_text_length(text_length),
            density=check_density(density),
            start_percent=start_percent,
            end_percent=end_percent,
            tile=parse_tile(tile),
            summarize=far_tiles == "summarize",
            dense_layers=parse_layers(dense_layers),
            min_tokens=min_tokens,
            qk_8bit=qk_8bit,
            strategy=strategy,
            node_id=unique_id,
        )
        return (settings,)
