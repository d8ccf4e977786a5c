"""Kernels that bring keys and values into the order, and the precision, in which attention reads them."""

import triton
import triton.language as tl

from .block_table import HEAD_ROW


@triton.jit(
    do_not_specialize=[
        "key_bias", "order", "k_head", "k_token", "v_head", "v_token",
        "heads_per_kv", "rows", "summary_row", "summaries",
    ]
)  # fmt: skip
def pack_keys(
    k: tl.tensor, v: tl.tensor, key_bias: tl.tensor,
    packed_k: tl.tensor, packed_v: tl.tensor, packed_bias: tl.tensor,
    heads: tl.tensor, order: tl.tensor, group_bounds: tl.tensor,
    k_head: tl.tensor, k_token: tl.tensor, v_head: tl.tensor, v_token: tl.tensor,
    heads_per_kv: tl.tensor, rows: tl.tensor, summary_row: tl.tensor, summaries: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Gather one group of one head into packed rows. The first `summaries` groups also leave their mean."""
    group, slot = tl.program_id(0), tl.program_id(1)
    head = (tl.load(heads + slot * HEAD_ROW) // heads_per_kv).to(tl.int64)
    head_row = slot.to(tl.int64) * rows
    cols = tl.arange(0, WIDTH)
    end = tl.load(group_bounds + group + 1)
    k_sum = tl.zeros([STEP, WIDTH], tl.float32)
    v_sum = tl.zeros([STEP, WIDTH], tl.float32)
    weight_sum = tl.zeros([STEP], tl.float32)
    for first in range(tl.load(group_bounds + group), end, STEP):
        row = first + tl.arange(0, STEP)
        real = row < end
        token = tl.load(order + row, real, 0).to(tl.int64)
        bias = tl.load(key_bias + token, real, float("-inf"))
        # Hidden keys become zeros: whatever they hold, it reaches no summary and no 8-bit scale.
        wanted = (bias > float("-inf"))[:, None] & (cols < DIM)[None, :]
        keys = tl.load(k + ((head * k_head + token * k_token) * STRIDE_UNIT)[:, None] + cols[None, :], wanted, 0.0)
        values = tl.load(v + ((head * v_head + token * v_token) * STRIDE_UNIT)[:, None] + cols[None, :], wanted, 0.0)
        packed_at = (head_row + row)[:, None] * WIDTH + cols[None, :]
        tl.store(packed_k + packed_at, keys, real[:, None])
        tl.store(packed_v + packed_at, values, real[:, None])
        if slot == 0:
            tl.store(packed_bias + row, bias, real)
        weight = tl.exp2(bias)
        k_sum += keys * weight[:, None]
        v_sum += values * weight[:, None]
        weight_sum += weight
    if group < summaries:
        count = tl.sum(weight_sum, 0)
        empty = count < 1e-30
        count = tl.where(empty, 1.0, count)
        summary_at = (head_row + summary_row + group) * WIDTH + cols
        tl.store(packed_k + summary_at, tl.sum(k_sum, 0) / count)
        tl.store(packed_v + summary_at, tl.sum(v_sum, 0) / count)
        tl.store(packed_bias + summary_row + group, tl.where(empty, float("-inf"), tl.log2(count)), slot == 0)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Round to nearest; a plain cast truncates, which doubles the error."""
    return (x + tl.where(x < 0, -0.5, 0.5)).to(tl.int8)


@triton.jit(do_not_specialize=["rows", "spacing"])
def sample_key_means(
    packed_k: tl.tensor, packed_bias: tl.tensor, means: tl.tensor, rows: tl.tensor, spacing: tl.tensor,
    WIDTH: tl.constexpr, SAMPLES: tl.constexpr,
) -> None:  # fmt: skip
    """Softmax ignores any vector that is taken from all keys, so a sample's mean serves as well as the exact one."""
    slot = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * 16 + tl.arange(0, 16)
    row = tl.arange(0, SAMPLES) * spacing
    live = tl.load(packed_bias + row, row < rows, float("-inf")) > float("-inf")
    keys = tl.load(packed_k + (slot * rows + row)[:, None] * WIDTH + cols[None, :], live[:, None], 0.0)
    tl.store(means + slot * WIDTH + cols, tl.sum(keys.to(tl.float32), 0) / tl.maximum(tl.sum(live.to(tl.int32), 0), 1))


@triton.jit
def quantize_keys(
    packed_k: tl.tensor, packed_bias: tl.tensor, means: tl.tensor, int8_k: tl.tensor, block_scales: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One block of one head: remove the mean, whose outlier channels would use up the range, and scale to int8."""
    slot = tl.program_id(1)
    block = slot.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    cols = tl.arange(0, WIDTH)
    at = (block * BLOCK_N + tl.arange(0, BLOCK_N))[:, None] * WIDTH + cols[None, :]
    live = tl.load(packed_bias + tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)) > float("-inf")
    keys = tl.where(live[:, None], tl.load(packed_k + at) - tl.load(means + slot * WIDTH + cols)[None, :], 0.0)
    scale = tl.maximum(tl.max(tl.max(tl.abs(keys), 1), 0), 1e-12) / 127
    tl.store(int8_k + at, to_int8(keys * (1.0 / scale)))
    tl.store(block_scales + block, scale)
