"""Other people's attention, each called in the way that suits it best."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import harness
import reference
from harness import Contender

CUDNN, FLASH, SDPA = "dense cuDNN", "dense SDPA flash", "dense SDPA"
FLEX_BLOCK = 128

Thw = tuple[int, int, int]


def sdpa(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(kernel):
        return scaled_dot_product_attention(q, k, v)


def dense_peers(q: Tensor, k: Tensor, v: Tensor, with_flash: bool = False) -> dict[str, Contender]:
    """The first is the one that ratios refer to: cuDNN, or where there is none, SDPA's own choice."""
    parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    if not (harness.ON_GPU and torch.backends.cuda.can_use_cudnn_attention(parameters)):
        return {SDPA: partial(scaled_dot_product_attention, q, k, v)}
    peers: dict[str, Contender] = {CUDNN: partial(sdpa, SDPBackend.CUDNN_ATTENTION, q, k, v)}
    if with_flash and torch.backends.cuda.can_use_flash_attention(parameters):
        peers[FLASH] = partial(sdpa, SDPBackend.FLASH_ATTENTION, q, k, v)
    return peers


def flex_on_tiled_input(qkv: tuple[Tensor, ...], grid: Thw, tile: Thw, window: Thw) -> tuple[Contender, Tensor]:
    """FlexAttention at its best: contiguous input already in tile order, and whole blocks that need no mask.

    Also returns the place of each of the model's tokens in its output.
    """
    t, h, w = reference.tile_coordinates(grid, tile, qkv[0].device).T
    order = ((t * grid[1] + h) * grid[2] + w).argsort(stable=True)
    firsts = order[::FLEX_BLOCK]
    visible = reference.window_mask(grid, tile, window, rows=firsts, device=order.device)[None, None, :, firsts]
    counts, blocks = visible.sum(3).int(), visible.byte().argsort(dim=3, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(torch.zeros_like(counts), blocks, counts, blocks, FLEX_BLOCK)
    q, k, v = (x[:, :, order].contiguous() for x in qkv)
    return partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=mask), order.argsort()


def sol_attn_peers(q: Tensor, k: Tensor, v: Tensor, density: float) -> dict[str, Contender]:
    """ComfyUI's own sparse kernel, plain and as its node recommends. Both keep a pooled term, like our summaries."""
    try:
        from comfy_kitchen import sol_attn
    except ImportError:
        print("\nThe rows for sol_attn are left out: install comfy-kitchen 0.2.44 or later.")
        return {}
    call = partial(sol_attn, *(x.transpose(1, 2) for x in (q, k, v)), topk_ratio=density)
    return {"comfy-kitchen sol_attn": call, "comfy-kitchen sol_attn, 256 extra tokens": partial(call, token_aug=256)}
