"""Attention for PyTorch tensors. Needs PyTorch alone, and raises where the nodes would fall back."""

from .contract import BackendError
from .dense.functions import attention, varlen_attention
from .sliding_tile.library import choose_windows, sliding_tile_attention, video_attention

__all__ = [
    "BackendError",
    "attention",
    "choose_windows",
    "sliding_tile_attention",
    "varlen_attention",
    "video_attention",
]
