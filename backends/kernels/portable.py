"""Block-list attention in plain Triton, for any NVIDIA or AMD card.

`block_table` describes its input, and `softmax` explains `FIXED_PEAK`.
"""

import triton
import triton.language as tl

from .block_table import HEAD_ROW, ITEM_HEADER, locate_item, read_item
from .pack import to_int8
from .softmax import HEADROOM, absorb_block, finish_softmax, overflowed, start_softmax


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
def block_bias(lists: tl.tensor, packed_bias: tl.tensor, i: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    starts, bits, whole, _unbiased, _blocks = lists
    key = tl.arange(0, BLOCK_N)
    word = tl.full([BLOCK_N], -1, tl.int32)
    for w in tl.static_range(BLOCK_N // 32):
        word = tl.where(key // 32 == w, tl.load(bits + (i - whole) * (BLOCK_N // 32) + w, i >= whole, -1), word)
    return tl.where((word >> (key % 32)) & 1 != 0, tl.load(packed_bias + tl.load(starts + i) + key), float("-inf"))


@triton.jit
def score_block(
    queries: tl.tensor, row_scale: tl.tensor, keys: tl.tensor, block_scales: tl.tensor, row: tl.tensor,
    bias: tl.tensor, scale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The scores, and for each row the factor that makes them logits."""
    if keys.dtype == tl.int8:
        scores = tl.dot(queries, keys.T, out_dtype=tl.int32).to(tl.float32)
        row_scale *= tl.load(block_scales + row // keys.shape[0])
        if bias is not None:
            scores = scores * row_scale[:, None] + bias[None, :]
            row_scale = tl.full(row_scale.shape, 1.0, tl.float32)
    elif bias is not None:
        # Going in through the accumulator, the bias needs no registers of its own.
        start = tl.broadcast_to((bias * (1.0 / scale))[None, :], (queries.shape[0], keys.shape[0]))
        scores = tl.dot(queries, keys.T, start)
    else:
        scores = tl.dot(queries, keys.T)
    return scores, row_scale


@triton.jit
def attend_item(
    tensors: tl.tensor, packed: tl.tensor, block_scales: tl.tensor, lists: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    DESCRIPTORS: tl.constexpr, FIXED_PEAK: tl.constexpr, AGAIN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns whether it overflowed. `AGAIN` is the rare second walk of the list, built to be small.

    Positions are read anew for each use, to hold no registers during the loops.
    """
    q, q_token, out, out_token, positions = tensors
    packed_k, packed_v, packed_bias, head_row = packed
    starts, _bits, _whole, unbiased, blocks = lists
    cols = tl.arange(0, WIDTH)[None, :]
    token = tl.load(positions + tl.arange(0, BLOCK_M), volatile=True).to(tl.int64)[:, None]
    queries = tl.load(q + token * q_token * STRIDE_UNIT + cols, (token >= 0) & (cols < DIM), 0.0)
    row_scale = tl.full([BLOCK_M], scale, tl.float32)
    if block_scales is not None:
        step = tl.maximum(tl.max(tl.abs(queries.to(tl.float32)), 1), 1e-12) / 127
        queries = to_int8(queries * (1.0 / step)[:, None])
        row_scale *= step
        if DESCRIPTORS and not AGAIN:
            # Hopper's products overlap only if an operand comes straight from a load: pass through our own output rows.
            parked = (out + token * out_token * STRIDE_UNIT).to(tl.pointer_type(tl.int8)) + cols
            tl.store(parked, queries, (token >= 0) & (cols < DIM))
            tl.debug_barrier()
            queries = tl.load(parked, (token >= 0) & (cols < DIM), 0)

    acc, peak, total = start_softmax(BLOCK_M, WIDTH)
    if FIXED_PEAK:
        row = head_row + tl.load(starts)
        keys = load_block(packed_k, row, WIDTH, BLOCK_N, DESCRIPTORS)
        bias = block_bias(lists, packed_bias, 0, BLOCK_N)
        scores, factor = score_block(queries, row_scale, keys, block_scales, row, bias, scale)
        peak = tl.maximum(peak, tl.max(scores, 1) * factor)
        if q.dtype.element_ty == tl.bfloat16:
            peak += HEADROOM
    if not AGAIN:
        for i in range(unbiased):
            row = head_row + tl.load(starts + i)
            keys = load_block(packed_k, row, WIDTH, BLOCK_N, DESCRIPTORS)
            scores, factor = score_block(queries, row_scale, keys, block_scales, row, None, scale)
            values = load_block(packed_v, row, WIDTH, BLOCK_N, DESCRIPTORS)
            acc, peak, total = absorb_block(acc, peak, total, scores, factor, values, FIXED_PEAK)
    for i in tl.range(0 if AGAIN else unbiased, blocks, num_stages=1 if AGAIN else None):
        row = head_row + tl.load(starts + i)
        keys = load_block(packed_k, row, WIDTH, BLOCK_N, DESCRIPTORS)
        bias = block_bias(lists, packed_bias, i, BLOCK_N)
        scores, factor = score_block(queries, row_scale, keys, block_scales, row, bias, scale)
        values = load_block(packed_v, row, WIDTH, BLOCK_N, DESCRIPTORS)
        acc, peak, total = absorb_block(acc, peak, total, scores, factor, values, FIXED_PEAK)

    token = tl.load(positions + tl.arange(0, BLOCK_M), volatile=True).to(tl.int64)[:, None]
    failed = overflowed(acc, total) if FIXED_PEAK else False
    tl.store(out + token * out_token * STRIDE_UNIT + cols, finish_softmax(acc, total), (token >= 0) & (cols < DIM))
    return failed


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
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    DESCRIPTORS: tl.constexpr, FIXED_PEAK: tl.constexpr,
) -> None:  # fmt: skip
    """One item of one head. Queries are read, and results written, in the model's own order."""
    slot, index = locate_item(tl.program_id(0), slots, long_items, other_items)
    if index >= tl.load(heads + slot * HEAD_ROW + 2):
        return
    head = tl.load(heads + slot * HEAD_ROW).to(tl.int64)
    table = tables + tl.load(heads + slot * HEAD_ROW + 1)
    item = table + index * (ITEM_HEADER + BLOCK_M)
    lists = read_item(table, item, limits)
    q += head * q_head * STRIDE_UNIT
    out += head * out_head * STRIDE_UNIT
    tensors = (q, q_token, out, out_token, item + ITEM_HEADER)
    packed = (packed_k, packed_v, packed_bias, slot * rows)
    failed = attend_item(
        tensors, packed, block_scales, lists, scale,
        DIM, WIDTH, STRIDE_UNIT, BLOCK_M, BLOCK_N, DESCRIPTORS, FIXED_PEAK, False,
    )  # fmt: skip
    if FIXED_PEAK:  # noqa: SIM102, settled when compiling
        if failed:
            tl.debug_barrier()
            attend_item(
                tensors, packed, block_scales, lists, scale,
                DIM, WIDTH, STRIDE_UNIT, BLOCK_M, BLOCK_N, DESCRIPTORS, False, True,
            )  # fmt: skip
