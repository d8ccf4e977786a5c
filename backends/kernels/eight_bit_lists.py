"""Attention over lists of single keys with the inner loop of `eight_bit`. `key_lists` describes the lists."""

import triton.language as tl

from .eight_bit import absorb_int8, joined_sums, prepared, quantized, rotated, start_sums, value_unit
from .key_lists import KEY_MASK, LIST_BLOCK, entry_bias, read_group_item, with_missed
from .token_rows import for_any_size, head_rows, is_real, load_rows, mask_of, row_pointers


@for_any_size
def quantize_heads(
    k: tl.tensor, v: tl.tensor, key_bias: tl.tensor, ranges: tl.tensor,
    packed_k: tl.tensor, packed_v: tl.tensor, key_steps: tl.tensor,
    k_head: int, k_token: int, v_head: int, v_token: int, heads_per_kv: int, first_head: int,
    all_keys: int, masked_keys: int, key_blocks: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Some keys and values of one head. Hidden ones become zeros."""
    slot, cols, key = tl.program_id(1), tl.arange(0, WIDTH), tl.program_id(0) * STEP + tl.arange(0, STEP)
    head = (first_head + slot) // heads_per_kv
    visible = (key < all_keys) & (mask_of(key_bias, key, masked_keys) != float("-inf"))
    keys = load_rows(head_rows(k, head, k_head, k_token, STRIDE_UNIT), tl.where(visible, key, -1), cols, DIM)
    values = load_rows(head_rows(v, head, v_head, v_token, STRIDE_UNIT), tl.where(visible, key, -1), cols, DIM)
    keys, values = prepared(keys, values, visible, ranges + head * 2 * WIDTH)
    keys, steps = quantized(keys)
    row = slot.to(tl.int64) * key_blocks * LIST_BLOCK + key
    tl.store(packed_k + row[:, None] * WIDTH + cols[None, :], keys)
    tl.store(packed_v + row[:, None] * WIDTH + cols[None, :], values)
    tl.store(key_steps + row, steps)


@for_any_size
def attend_int8_lists(
    q: tl.tensor, out: tl.tensor, packed_k: tl.tensor, packed_v: tl.tensor, key_steps: tl.tensor, ranges: tl.tensor,
    key_bias: tl.tensor, keys: tl.tensor, members: tl.tensor, lists: tl.tensor, list_blocks: tl.tensor,
    missed_values: tl.tensor, missed_weights: tl.tensor,
    q_head: int, q_token: int, out_head: int, out_token: int, heads_per_kv: int, first_head: int, groups: int,
    key_blocks: int, list_room: int, scale: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    HALF_SUMS: tl.constexpr,
) -> None:  # fmt: skip
    """`BLOCK_M` queries of one group. Long items are left to the 16-bit kernel: the check must see this one's error."""
    PARTS: tl.constexpr = LIST_BLOCK // BLOCK_M
    head, group, entries, blocks = read_group_item(
        tl.program_id(0) // PARTS, keys, key_blocks, (first_head, groups, lists, list_blocks, list_room)
    )
    rows = members + group * LIST_BLOCK + tl.program_id(0) % PARTS * BLOCK_M + tl.arange(0, BLOCK_M)
    cols, lane = tl.arange(0, WIDTH), tl.arange(0, BLOCK_N)
    first_row = (head - first_head).to(tl.int64) * key_blocks * LIST_BLOCK
    k_rows, v_rows = (packed_k + first_row * WIDTH, 1, WIDTH), (packed_v + first_row * WIDTH, 1, WIDTH)
    queries, steps = quantized(
        rotated(load_rows(head_rows(q, head, q_head, q_token, STRIDE_UNIT), tl.load(rows), cols, DIM))
    )
    state = start_sums(BLOCK_M, WIDTH, HALF_SUMS)
    for block in range(blocks * (LIST_BLOCK // BLOCK_N)):
        entry = tl.load(entries + block * BLOCK_N + lane)
        key = entry & KEY_MASK
        state = absorb_int8(
            state, (queries, steps * scale), tl.load(row_pointers(k_rows, key, cols)),
            tl.load(key_steps + first_row + key), entry_bias(entry, key_bias), tl.load(row_pointers(v_rows, key, cols)),
            block,
        )  # fmt: skip
    result = joined_sums(state)[0] * value_unit(ranges + head // heads_per_kv * 2 * WIDTH, WIDTH)
    result = with_missed(result, (missed_values, missed_weights, group), cols)
    token, out_rows = tl.load(rows, volatile=True), head_rows(out, head, out_head, out_token, STRIDE_UNIT)
    tl.store(row_pointers(out_rows, token, cols), result, is_real(token, cols, DIM))
