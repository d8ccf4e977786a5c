"""Block-list attention in plain Triton, for any NVIDIA or AMD card. `block_table` describes its input."""

import triton
import triton.language as tl

from .block_table import HEAD_ROW, ITEM_HEADER, locate_item, read_item
from .pack import to_int8
from .softmax import absorb_block, finish_softmax, start_softmax


@triton.jit
def load_block(
    packed: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, DESCRIPTORS: tl.constexpr
) -> tl.tensor:
    if DESCRIPTORS:
        block = packed.load([row, 0])
    else:
        within = tl.arange(0, BLOCK_N)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        block = tl.load(packed + row.to(tl.int64) * WIDTH + within)
    return block


@triton.jit
def score_block(
    queries: tl.tensor, row_scale: tl.tensor, packed_k: tl.tensor, block_scales: tl.tensor, row: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, DESCRIPTORS: tl.constexpr, QK_8BIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    keys = load_block(packed_k, row, WIDTH, BLOCK_N, DESCRIPTORS)
    if QK_8BIT:
        scores = tl.dot(queries, keys.T, out_dtype=tl.int32).to(tl.float32)
        row_scale *= tl.load(block_scales + row // BLOCK_N)
    else:
        scores = tl.dot(queries, keys.T)
    return scores, row_scale


@triton.jit(
    do_not_specialize=[
        "limits", "q_head", "q_token", "out_head", "out_token", "rows", "slots", "long_items", "other_items",
    ]
)  # fmt: skip
def attend_blocks(
    q: tl.tensor, out: tl.tensor, packed_k: tl.tensor, packed_v: tl.tensor, packed_bias: tl.tensor,
    heads: tl.tensor, tables: tl.tensor, limits: tl.tensor,
    q_head: tl.tensor, q_token: tl.tensor, out_head: tl.tensor, out_token: tl.tensor,
    rows: tl.tensor, slots: tl.tensor, long_items: tl.tensor, other_items: tl.tensor, scale: tl.tensor,
    block_scales: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DESCRIPTORS: tl.constexpr, QK_8BIT: tl.constexpr,
) -> None:  # fmt: skip
    """One item of one head. Queries are read, and results written, in the model's own order."""
    slot, index = locate_item(tl.program_id(0), slots, long_items, other_items)
    if index >= tl.load(heads + slot * HEAD_ROW + 2):
        return
    head = tl.load(heads + slot * HEAD_ROW).to(tl.int64)
    table = tables + tl.load(heads + slot * HEAD_ROW + 1)
    item = table + index * (ITEM_HEADER + BLOCK_M)
    starts, bits, whole, unbiased, blocks = read_item(table, item, limits)

    cols = tl.arange(0, WIDTH)[None, :]
    token = tl.load(item + ITEM_HEADER + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    queries = tl.load(q + (head * q_head + token * q_token) * STRIDE_UNIT + cols, (token >= 0) & (cols < DIM), 0.0)
    row_scale = tl.full([BLOCK_M], scale, tl.float32)
    if QK_8BIT:
        step = tl.maximum(tl.max(tl.abs(queries.to(tl.float32)), 1), 1e-12) / 127
        queries = to_int8(queries * (1.0 / step)[:, None])
        row_scale *= step

    head_row = slot * rows
    acc, peak, total = start_softmax(BLOCK_M, WIDTH)
    for i in range(unbiased):
        row = head_row + tl.load(starts + i)
        scores, block_scale = score_block(
            queries, row_scale, packed_k, block_scales, row, WIDTH, BLOCK_N, DESCRIPTORS, QK_8BIT
        )
        values = load_block(packed_v, row, WIDTH, BLOCK_N, DESCRIPTORS)
        acc, peak, total = absorb_block(acc, peak, total, scores, block_scale, values)

    key = tl.arange(0, BLOCK_N)
    for i in range(unbiased, blocks):
        start = tl.load(starts + i)
        word = tl.full([BLOCK_N], -1, tl.int32)
        for w in tl.static_range(BLOCK_N // 32):
            word = tl.where(key // 32 == w, tl.load(bits + (i - whole) * (BLOCK_N // 32) + w, i >= whole, -1), word)
        bias = tl.where((word >> (key % 32)) & 1 != 0, tl.load(packed_bias + start + key), float("-inf"))
        scores, block_scale = score_block(
            queries, row_scale, packed_k, block_scales, head_row + start, WIDTH, BLOCK_N, DESCRIPTORS, QK_8BIT
        )
        values = load_block(packed_v, head_row + start, WIDTH, BLOCK_N, DESCRIPTORS)
        logits = scores * block_scale[:, None] + bias[None, :]
        acc, peak, total = absorb_block(acc, peak, total, logits, tl.full([BLOCK_M], 1.0, tl.float32), values)

    # Read again, so that the positions hold no registers during the loops.
    token = tl.load(item + ITEM_HEADER + tl.arange(0, BLOCK_M), volatile=True).to(tl.int64)[:, None]
    out_at = (head * out_head + token * out_token) * STRIDE_UNIT + cols
    tl.store(out + out_at, finish_softmax(acc, total), (token >= 0) & (cols < DIM))
