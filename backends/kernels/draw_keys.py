"""The draw: one pass over a head's keys and values makes the lists of `key_lists`. `key_worth` explains the chances.

The same pass gives the attention of each group's mean query over all keys, less that over the sample: what the sample
misses. Most of that error is common to the group's queries, and `correct_output` takes it out.
"""

import triton
import triton.language as tl

from .key_lists import KEY_BITS, LIST_BLOCK, NO_KEY, SURPRISE_STEP
from .key_worth import INVERSE_LENGTH, LUCK, PRIOR, SEGMENTS, TRAITS, is_own
from .token_rows import GROUP, for_any_size, head_rows, load_rows, mask_of

WHOLE = tl.constexpr(2.0**23)  # adding it leaves a float32's nearest integer in its low bits, at full rate
WHOLE_BITS = tl.constexpr(0x4B000000)
ATTEMPTS = tl.constexpr(12)  # each raises a level at least four times as far as the last
OVERRUN = tl.constexpr(64)  # entries behind a segment, for a step's keys: no store need check its bounds
SUMS = tl.constexpr(4)  # of a segment: its entries, the weight that they miss, and the weight of all its keys


@triton.jit
def store_drawn(rows: tl.tensor, offsets: tl.tensor, entries: tl.tensor, ones: tl.tensor, PTX: tl.constexpr) -> None:
    """`tl.store` first passes everything through shared memory, to coalesce what cannot be coalesced."""
    if PTX:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b64 a; setp.gt.f32 p, $4, 0.0; mad.wide.u32 a, $2, 4, $1;"
            "@p st.global.b32 [a], $3; mov.b32 $0, 0; }",
            "=r,l,r,r,f", [rows.to(tl.int64)[:, None], offsets, entries, ones], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    else:
        tl.store(rows[:, None] + offsets, entries, ones > 0)


@for_any_size
def draw_segments(
    k: tl.tensor, v: tl.tensor, slot_keys: tl.tensor, centres: tl.tensor, traits: tl.tensor, levels: tl.tensor,
    lists: tl.tensor, segment_sums: tl.tensor, segment_values: tl.tensor,
    k_head: int, k_token: int, v_head: int, v_token: int, heads_per_kv: int, first_head: int,
    groups: int, segment_blocks: int, own_blocks: int, segment_room: int, list_room: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Some groups draw from one segment. A group whose part of the list runs over draws again from a higher level.

    Each entry carries its own chance, so segments need not agree on a level.
    """
    group, segment, slot = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1), tl.program_id(2)
    head, cols, lane, real = first_head + slot, tl.arange(0, WIDTH), tl.arange(0, BLOCK_N), group < groups
    k_rows = head_rows(k, head // heads_per_kv, k_head, k_token, STRIDE_UNIT)
    v_rows = head_rows(v, head // heads_per_kv, v_head, v_token, STRIDE_UNIT)
    centre = tl.load(centres + (head * groups + group)[:, None] * WIDTH + cols[None, :], real[:, None], 0.0)
    level = tl.load(levels + head * groups + group, real, float("inf"))
    segment_slots = segment_blocks * GROUP
    slots, row = SEGMENTS * segment_slots, slot * groups + group
    traits += head.to(tl.int64) * TRAITS * slots
    entries = lists + (row.to(tl.int64) * list_room + own_blocks) * LIST_BLOCK + segment * segment_room
    entries -= WHOLE_BITS + 1
    capacity = segment_room - OVERRUN
    triangle = (lane[:, None] <= lane[None, :]).to(tl.float16)  # a product with it counts the drawn keys so far

    raised, attempt = tl.zeros([BLOCK_M], tl.float32), 0
    while attempt < ATTEMPTS:
        count, missed_value = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, WIDTH], tl.float32)
        missed_weight, weight = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M], tl.float32)
        for first in range(segment * segment_slots, (segment + 1) * segment_slots, BLOCK_N):
            key, trait = tl.load(slot_keys + first + lane), traits + first + lane
            scores = tl.dot(centre, load_rows(k_rows, key, cols, DIM).T)
            excess = tl.minimum(scores + tl.load(trait + PRIOR * slots)[None, :] - (level + raised)[:, None], 60.0)
            odds, inverse_length = tl.exp2(excess), tl.load(trait + INVERSE_LENGTH * slots)[None, :]
            weight += tl.sum(odds * inverse_length, 1)
            chance = tl.where(is_own(trait, slots, group), 0.0, tl.minimum(odds, 1.0))
            ones = tl.where(chance >= tl.load(trait + LUCK * slots)[None, :], 1.0, 0.0)

            missed = (chance - ones) * inverse_length
            missed_weight += tl.sum(missed, 1)
            missed_value = tl.dot(missed.to(centre.dtype), load_rows(v_rows, key, cols, DIM), missed_value)

            counts = tl.dot(ones.to(tl.float16), triangle)
            offsets = (counts + (tl.minimum(count, capacity) + WHOLE)[:, None]).to(tl.int32, bitcast=True)
            surprise = tl.maximum(excess * (-1 / SURPRISE_STEP) + WHOLE, WHOLE).to(tl.int32, bitcast=True)
            store_drawn(entries, offsets, (surprise << KEY_BITS) + key[None, :], ones, PTX)
            count += tl.max(counts, 1)

        to_level, at = tl.exp2(tl.minimum(raised, 40.0)), row * SEGMENTS + segment
        tl.store(segment_sums + at * SUMS, tl.minimum(count, capacity), real)
        tl.store(segment_sums + at * SUMS + 1, missed_weight * to_level, real)
        tl.store(segment_sums + at * SUMS + 2, weight * to_level, real)
        tl.store(segment_values + at[:, None] * WIDTH + cols[None, :], missed_value * to_level[:, None], real[:, None])
        too_many = count > capacity
        raised = tl.where(too_many, raised * 4 + tl.log2(tl.maximum(count / capacity, 1.0)) + 0.25, raised)
        attempt = tl.where(tl.max(too_many.to(tl.int32), 0) > 0, attempt + 1, ATTEMPTS)
        tl.debug_barrier()


@for_any_size
def join_segments(
    key_bias: tl.tensor, members: tl.tensor, places: tl.tensor, lists: tl.tensor, segment_sums: tl.tensor,
    segment_values: tl.tensor, list_blocks: tl.tensor, missed_values: tl.tensor, missed_weights: tl.tensor,
    pairs: tl.tensor, first_head: int, query_count: int, all_keys: int, own_shift: int, masked_keys: int,
    segment_room: int, list_room: int, WIDTH: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One group's list, in place: its own tokens, then the segments without gaps. Also the sums of the segments.

    Own tokens come first because they score near the top, and the first block sets the softmax's fixed peak.
    """
    group, groups, slot = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    head, row, lane = first_head + slot, slot * groups + group, tl.arange(0, GROUP)
    entries, result = lists + row.to(tl.int64) * list_room * LIST_BLOCK, head * groups + group
    token = tl.load(members + result * GROUP + lane)
    length, listed = 0, 0
    for shifted in range(1 + (own_shift > 0)):
        key = token + shifted * own_shift
        repeated = (
            tl.load(places + head * query_count + key, (key >= 0) & (key < shifted * query_count), -GROUP) // GROUP
            == group
        )
        wanted = (token >= 0) & (key < all_keys) & ~repeated
        wanted &= mask_of(key_bias, key, masked_keys) != float("-inf")
        tl.store(entries + length + lane, tl.where(wanted, key, NO_KEY))
        length, listed = length + GROUP, listed + tl.sum(wanted.to(tl.int32), 0)

    start, sums = length, segment_sums + row * SEGMENTS * SUMS
    for segment in range(SEGMENTS):
        count = tl.load(sums + segment * SUMS).to(tl.int32)
        for first in range(0, count, STEP):
            at = first + tl.arange(0, STEP)
            moved = tl.load(entries + start + segment * segment_room + at, at < count)
            tl.debug_barrier()
            tl.store(entries + length + at, moved, at < count)
        length += count
    tl.debug_barrier()
    blocks = tl.cdiv(length, LIST_BLOCK)
    tl.store(entries + length + lane, NO_KEY, length + lane < blocks * LIST_BLOCK)
    tl.store(list_blocks + row, blocks)
    tl.store(pairs + result, (listed + length - start).to(tl.float32) * tl.sum((token >= 0).to(tl.float32), 0))

    each, cols = tl.arange(0, SEGMENTS), tl.arange(0, WIDTH)
    inverse = 1.0 / tl.maximum(tl.sum(tl.load(sums + each * SUMS + 2), 0), 1.0)
    values = tl.load(segment_values + (row * SEGMENTS + each)[:, None] * WIDTH + cols[None, :])
    tl.store(missed_values + result * WIDTH + cols, tl.sum(values, 0) * inverse)
    tl.store(missed_weights + result, tl.sum(tl.load(sums + each * SUMS + 1), 0) * inverse)
