"""How far a sparse call's output is from dense attention, measured on a sample of its video queries."""

from dataclasses import replace

import torch
from torch import Tensor

from ..contract import Call
from ..dense.pytorch import PYTORCH
from ..sliding_tile.geometry import TokenSequence
from .query_sample import sample_positions, upload


@torch.no_grad()
def sampled_error(call: Call, layout: TokenSequence, output: Tensor, seed: int = 0) -> Tensor:
    """The root mean square over heads of the relative L2 error. It stays on the device, so nothing waits for it.

    The sample is not the one that chose the windows, which would flatter them.
    """
    rows = upload(layout.before + sample_positions(layout.video_tokens, "error", seed), call.q.device)
    dense = PYTORCH.attend(replace(call, q=call.q[:, :, rows])).float()
    squared_error = (output[:, :, rows] - dense).square().sum((0, 2, 3))
    return (squared_error / dense.square().sum((0, 2, 3)).clamp_min(1e-30)).mean().sqrt()
