"""ComfyUI entry point."""

from .nodes.attention_backend import AttentionBackendPatch
from .nodes.benchmark.node import AttentionBenchmark
from .nodes.methods import METHODS
from .nodes.raylight.raylight_node import RaylightAttentionBackend
from .nodes.result_store import register_results_route
from .nodes.sliding_tile.preview import register_route
from .nodes.sliding_tile.strategy_loader import SlidingTileStrategy, register_folder

NODE_CLASS_MAPPINGS = {
    "AttentionBackendPatch": AttentionBackendPatch,
    **{method.settings_node.__name__: method.settings_node for method in METHODS.values()},
    "SlidingTileStrategy": SlidingTileStrategy,
    "AttentionBenchmark": AttentionBenchmark,
    "RaylightAttentionBackend": RaylightAttentionBackend,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "AttentionBackendPatch": "Attention Backend",
    **{method.settings_node.__name__: method.settings_title for method in METHODS.values()},
    "SlidingTileStrategy": "Load Sliding Tile Strategy",
    "AttentionBenchmark": "Attention Benchmark",
    "RaylightAttentionBackend": "Attention Backend (raylight)",
}
WEB_DIRECTORY = "./js"

register_folder()
register_route()
register_results_route()
