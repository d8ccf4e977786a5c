"""ComfyUI entry point."""

from .nodes.attention_backend import AttentionBackendPatch
from .nodes.benchmark.node import AttentionBenchmark
from .nodes.sliding_tile.preview import register_route
from .nodes.sliding_tile.strategy_loader import SlidingTileStrategy, register_folder
from .nodes.sliding_tile.tile_settings import SlidingTileSettings

NODE_CLASS_MAPPINGS = {
    "AttentionBackendPatch": AttentionBackendPatch,
    "SlidingTileSettings": SlidingTileSettings,
    "SlidingTileStrategy": SlidingTileStrategy,
    "AttentionBenchmark": AttentionBenchmark,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "AttentionBackendPatch": "Attention Backend",
    "SlidingTileSettings": "Sliding Tile Settings",
    "SlidingTileStrategy": "Load Sliding Tile Strategy",
    "AttentionBenchmark": "Attention Benchmark",
}
WEB_DIRECTORY = "./js"

register_folder()
register_route()
