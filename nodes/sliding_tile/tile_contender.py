"""The row of sliding tiles in the benchmark."""

from functools import partial

from ...backends.contract import Call
from ...backends.sliding_tile import executors
from ...backends.sliding_tile.geometry import Tiling, TokenSequence
from ...backends.sliding_tile.selection import select_windows
from ...backends.sliding_tile.tile_call import TileCall
from ...backends.sliding_tile.tile_run import TileRun
from ...backends.sliding_tile.tile_settings import TileSettings
from ..benchmark.contender import Contender, sparse_contender
from ..benchmark.shape import AttentionShape


def tile_contender(call: Call, shape: AttentionShape) -> Contender:
    if not shape.is_known_video:
        reason = "sliding_tile needs a video model that this pack knows, and this is none. Use another backend."
        return Contender(TileRun.name, "sparse", reason)
    defaults = TileSettings()
    tiling = Tiling(TokenSequence(shape.grid_thw), defaults.tile_for(shape.grid_thw))
    windows = select_windows(call, tiling, defaults.density, defaults.summarize)
    tiled = TileCall(call, tiling, windows, defaults.summarize)
    executor = executors.choose(tiled)
    cost = f"Density {sum(map(tiling.density, windows)) / len(windows):.2f}, without the time to choose windows."
    attend = partial(executor.attend, tiled)
    return sparse_contender(TileRun.name, executor, attend, cost, is_small=shape.tokens < defaults.min_tokens)
