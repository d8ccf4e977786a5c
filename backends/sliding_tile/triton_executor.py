"""Plan, pack and attend on a GPU, a few heads at a time. The portable and the Hopper kernel differ only at launch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..caches import MIB, cached
from ..chunks import head_sets
from ..contract import Call
from ..kernels.launch import (
    COMPILE_OPTIONS,
    LOG2_E,
    head_constants,
    kernel_ready,
    on_device,
    run_first_that_fits,
    unit_strides,
)
from ..kernels.launch_settings import Launch, architecture_of
from ..masks import key_bias
from .geometry import SUMMARY_TOKENS, Tiling
from .plan import BlockShape, BlockTable, PackedRows, block_table
from .tile_call import TileCall

PACKED_SHARE_OF_Q = 0.42  # with the tables, this keeps the extra memory under half a copy of q
SMALL_PACK_BYTES = 64 << 20  # a smaller pack saves nothing that matters, and its launch would not fill the GPU
NO_LIMIT = 1 << 30
MEAN_SAMPLES = 512
FIXED_PEAK_DTYPES = (torch.bfloat16,)  # float16 weights would overflow so often that nothing was gained


@dataclass(frozen=True)
class Packed:
    """Keys and values of a few heads, as (heads * rows, width). All packs of a call take turns in these buffers."""

    k: Tensor
    v: Tensor
    bias: Tensor  # of each row, in powers of two; minus infinity for padding
    block_scales: Tensor | None = None  # set when `k` is int8


# Starts a kernel, given its program count, the packed keys, and the arguments that both kernels share.
Starter = Callable[[int, Packed, dict[str, Any]], None]


@cached(16 * MIB)
def pack_tables(tiling: Tiling, device: torch.device) -> tuple[Tensor, Tensor]:
    """Tile order, and the bounds of the groups that one program packs: the summary groups, then the global tokens."""
    sequence = tiling.sequence
    global_ends = torch.arange(sequence.video_tokens, sequence.tokens, SUMMARY_TOKENS) + SUMMARY_TOKENS
    bounds = torch.cat([tiling.summary_bounds, global_ends.clamp(max=sequence.tokens)])
    return tiling.order.int().to(device), bounds.int().to(device)


def _masked_keys(sparse: TileCall, order: Tensor, block_keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each batch entry: the keys' bias, their packed order, and the kernels' limits. Nothing waits for the GPU."""
    batch, _, tokens, _ = sparse.dense.q.shape
    limits = order.new_full((batch, 2), NO_LIMIT)
    bias = key_bias(sparse.dense)
    if bias is None:
        return order.new_zeros(tokens, dtype=torch.float32).expand(batch, -1), order.expand(batch, -1), limits
    sequence = sparse.tiling.sequence
    if len(sparse.tiling.tile_sizes) == 1 and sequence.tokens == sequence.video_tokens:
        # Dense attention may take its keys in any order: unbiased ones first, and hidden ones not at all.
        biased, hidden = bias != 0, bias == -math.inf
        limits[:, 0] = (~biased).sum(1) // block_keys
        limits[:, 1] = (((~hidden).sum(1) + block_keys - 1) // block_keys).clamp(min=1)
        return bias * LOG2_E, (biased.byte() + hidden).argsort(dim=1, stable=True).int(), limits
    limits[:, 0] *= (bias[:, sequence.before : sequence.before + sequence.video_tokens] == 0).all(1)
    return bias * LOG2_E, order.expand(batch, -1), limits


def _heads_of_packs(tables: Sequence[BlockTable], bytes_per_head: int, q_bytes: int) -> list[Sequence[int]]:
    """Heaviest first: a launch that ends on short items leaves no SM idle."""
    by_work = sorted(range(len(tables)), key=lambda head: -tables[head].blocks)
    return head_sets(by_work, lambda head: bytes_per_head, max(q_bytes * PACKED_SHARE_OF_Q, SMALL_PACK_BYTES))


def _upload_heads(tables: Sequence[BlockTable], packs: list[Sequence[int]]) -> tuple[Tensor, Sequence[Tensor]]:
    """The call's distinct tables as one tensor, and each pack's rows that point into it."""
    distinct = {id(table): table.entries for table in tables}
    table_at, total = {}, 0
    for key, entries in distinct.items():
        table_at[key] = total
        total += len(entries)
    joined = torch.cat(list(distinct.values())) if len(distinct) > 1 else tables[0].entries
    rows = [(head, table_at[id(tables[head])], tables[head].items, 0) for pack in packs for head in pack]
    heads = torch.tensor(rows, dtype=torch.int32).to(joined.device, non_blocking=True)
    return joined, heads.split([len(pack) for pack in packs])


def _allocate(call: Call, slots: int, packing: PackedRows, width: int) -> Packed:
    buffers = call.k.new_empty(2, slots, packing.rows, width)
    buffers[:, :, call.k.shape[2] :] = 0  # padding gets no weight, but zero times a stray NaN would still be NaN
    k, v = buffers.flatten(1, 2)
    return Packed(k, v, call.k.new_full((packing.rows,), -math.inf, dtype=torch.float32))


def _quantized(packed: Packed, slots: int, block_keys: int) -> Packed:
    from ..kernels.pack import quantize_keys, sample_key_means

    rows, width = len(packed.bias), packed.k.shape[1]
    means = packed.bias.new_empty(slots, width)
    int8_k = packed.k.new_empty(slots * rows, width, dtype=torch.int8)
    scales = packed.bias.new_empty(slots * rows // block_keys)
    spacing = math.ceil(rows / MEAN_SAMPLES)
    sample_key_means[(slots, width // 16)](
        packed.k, packed.bias, means, rows, spacing, width, MEAN_SAMPLES, **COMPILE_OPTIONS
    )
    quantize_keys[(rows // block_keys, slots)](
        packed.k, packed.bias, means, int8_k, scales, width, block_keys, **COMPILE_OPTIONS
    )
    return replace(packed, k=int8_k, block_scales=scales)


def _attend(sparse: TileCall, shape: BlockShape, start: Starter) -> Tensor:
    from ..kernels.pack import pack_keys

    call, tiling = kernel_ready(sparse.dense), sparse.tiling
    q, k, v, out = call.q, call.k, call.v, call.new_output()
    constants = head_constants(q.shape[3])
    packing = PackedRows.of(tiling, sparse.summarize)
    by_window = {
        x: block_table(tiling, tiling.extent(x), sparse.summarize, shape, q.device) for x in set(sparse.windows)
    }
    tables = [by_window[window] for window in sparse.windows]
    bytes_per_head = packing.rows * constants["WIDTH"] * (5 if shape.aligned else 4)
    packs = _heads_of_packs(tables, bytes_per_head, q.numel() * q.element_size())
    joined, head_rows = _upload_heads(tables, packs)
    order, group_bounds = pack_tables(tiling, q.device)
    packed = _allocate(call, len(packs[0]), packing, constants["WIDTH"])
    (_, q_head, q_token), (_, out_head, out_token) = unit_strides(q), unit_strides(out)
    long_items = tables[0].long_items

    for entry, (bias, key_order, limits) in enumerate(zip(*_masked_keys(sparse, order, shape.keys), strict=True)):
        for pack, heads in zip(packs, head_rows, strict=True):
            pack_keys[(len(group_bounds) - 1, len(pack))](
                k[entry], v[entry], bias, packed.k, packed.v, packed.bias, heads, key_order, group_bounds,
                *unit_strides(k)[1:], *unit_strides(v)[1:], q.shape[1] // k.shape[1],
                packing.rows, packing.summary_row, packing.summaries, **constants, STEP=32, **COMPILE_OPTIONS,
            )  # fmt: skip
            items = max(tables[head].items for head in pack)
            shared = {
                "q": q[entry], "out": out[entry], "packed_bias": packed.bias,
                "heads": heads, "tables": joined, "limits": limits,
                "q_head": q_head, "q_token": q_token, "out_head": out_head, "out_token": out_token,
                "rows": packing.rows, "slots": len(pack), "long_items": long_items, "other_items": items - long_items,
                "scale": call.scale * LOG2_E, **COMPILE_OPTIONS,
            }  # fmt: skip
            start(items * len(pack), _quantized(packed, len(pack), shape.keys) if shape.aligned else packed, shared)
    return out


def attend_portable_with(sparse: TileCall, launch: Launch) -> Tensor:
    from ..kernels.portable import attend_blocks

    constants = head_constants(sparse.dense.q.shape[3])

    def start(programs: int, packed: Packed, shared: dict[str, Any]) -> None:
        k, v = packed.k, packed.v
        if launch.descriptors:
            from triton.tools.tensor_descriptor import TensorDescriptor

            k, v = (TensorDescriptor.from_tensor(x, [launch.block_n, constants["WIDTH"]]) for x in (k, v))
        attend_blocks[(programs,)](
            packed_k=k, packed_v=v, block_scales=packed.block_scales, **shared, **constants,
            BLOCK_M=launch.block_m, BLOCK_N=launch.block_n, DESCRIPTORS=launch.descriptors,
            FIXED_PEAK=launch.fixed_peak and sparse.dense.q.dtype in FIXED_PEAK_DTYPES,
            num_warps=launch.warps, num_stages=launch.stages,
        )  # fmt: skip

    with on_device(sparse.dense.q.device):
        return _attend(sparse, BlockShape(launch.block_m, launch.block_n, aligned=sparse.qk_8bit), start)


def attend_portable(sparse: TileCall) -> Tensor:
    q = sparse.dense.q
    launches = architecture_of(q.device).launches_for(q.shape[3], sparse.qk_8bit)
    variant = ("blocks", q.device, q.shape[3], sparse.qk_8bit)
    return run_first_that_fits(variant, launches, lambda launch: attend_portable_with(sparse, launch))


def attend_hopper(sparse: TileCall) -> Tensor:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from ..kernels.hopper import BLOCK, attend_blocks

    dim = sparse.dense.q.shape[3]
    swizzle = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)

    def start(programs: int, packed: Packed, shared: dict[str, Any]) -> None:
        k, v = (TensorDescriptor.from_tensor(x, [BLOCK.value, dim], swizzle) for x in (packed.k, packed.v))
        attend_blocks[(programs,)](
            packed_k=k, packed_v=v, **shared, DIM=dim, FIXED_PEAK=packed.k.dtype in FIXED_PEAK_DTYPES,
            num_warps=4, maxnreg=168,
        )  # fmt: skip

    with on_device(sparse.dense.q.device):
        return _attend(sparse, BlockShape(BLOCK.value, BLOCK.value), start)
