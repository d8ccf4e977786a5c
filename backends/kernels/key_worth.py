"""What each key is worth to each group, and the level from which it is certain to be drawn.

A key's worth is its score for the group's mean query plus a prior, in powers of two. Its chance is `2^(worth - level)`,
and stops at 1.

Keys lie in slots. Each run of `SEGMENTS` keys gives one to every segment, so that segments, which draw side by side,
fill alike on any head.
"""

import triton
import triton.language as tl

from . import adaptive_constants
from .head_statistics import OF_K, OF_Q, OF_V, load_standardised, read_summary
from .key_lists import NO_KEY
from .softmax import LOG2_E
from .token_rows import GROUP, for_any_size, head_rows, load_rows, mask_of, scrambled, spread_sample

SEGMENTS = tl.constexpr(adaptive_constants.SEGMENTS)
LEVEL_SAMPLES = tl.constexpr(adaptive_constants.LEVEL_SAMPLES)
VARIANCE_WEIGHT = tl.constexpr(adaptive_constants.VARIANCE_WEIGHT)
LENGTH_RANGE = tl.constexpr(adaptive_constants.LENGTH_RANGE)
LOWEST_MASK = tl.constexpr(adaptive_constants.LOWEST_MASK)
GOLDEN = tl.constexpr(adaptive_constants.GOLDEN)
LEAST_LUCK = tl.constexpr(2**-15.5)  # so that every drawn key's surprise fits its entry
CERTAIN = tl.constexpr(1.0e30)  # the prior of an exact key

# What the draw reads for each slot: rows of a float32 table. A key is an own token of up to two groups.
PRIOR, LUCK, INVERSE_LENGTH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
OWNER, SECOND_OWNER = tl.constexpr(3), tl.constexpr(4)
TRAITS = tl.constexpr(5)


@triton.jit
def rank_in(slot: tl.tensor, segment_slots: tl.tensor) -> tl.tensor:
    run = slot % segment_slots
    return run * SEGMENTS + (slot // segment_slots + (scrambled(run) >> 24).to(tl.int32)) % SEGMENTS


@triton.jit
def slot_of(rank: tl.tensor, segment_slots: tl.tensor) -> tl.tensor:
    run = rank // SEGMENTS
    return (rank + 256 - (scrambled(run) >> 24).to(tl.int32)) % SEGMENTS * segment_slots + run


@for_any_size
def index_tokens(
    queries: tl.tensor, ranked_keys: tl.tensor, key_bias: tl.tensor,
    keys: tl.tensor, slot_keys: tl.tensor, long_rows: tl.tensor,
    all_queries: int, query_count: int, all_keys: int, segment_slots: int, long_items: int, masked_keys: int, seed: int,
) -> None:  # fmt: skip
    """The visible keys by rank and by slot, and the rows of the long items: see `key_lists`."""
    block, lane = tl.program_id(0), tl.arange(0, GROUP)
    at = block * GROUP + lane
    if block * GROUP < SEGMENTS * segment_slots:
        rank = rank_in(at, segment_slots)
        key = tl.load(ranked_keys + rank, rank < all_keys, NO_KEY)
        key = tl.where(mask_of(key_bias, key, masked_keys) == float("-inf"), NO_KEY, key)
        tl.store(keys + rank, key)
        tl.store(slot_keys + at, key)
    if block <= long_items:
        row = tl.where(block == 0, checked_ranks(lane, query_count, seed), query_count + at - 2 * GROUP)
        token = tl.load(queries + row, (at // GROUP != 1) & (at > 0) & (row < all_queries), -1)
        tl.store(long_rows + at, tl.where(block == 1, lane, token))


@triton.jit
def checked_ranks(row: tl.tensor, query_count: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Of the check's queries. Row 0 has none: it is left as zeros."""
    return spread_sample(tl.maximum(row - 1, 0), GROUP - 1, query_count, seed)


@for_any_size
def describe_groups(
    q: tl.tensor, queries: tl.tensor, order: tl.tensor, members: tl.tensor, places: tl.tensor, centres: tl.tensor,
    q_head: int, q_token: int, query_count: int, scale: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """One group's tokens, their places in the order, and its mean query, scaled to give powers of two."""
    group, head, cols = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    row, place = head * tl.num_programs(0) + group, group * GROUP + tl.arange(0, GROUP)
    rank = tl.load(order + head * query_count + place, place < query_count, 0)
    token = tl.load(queries + rank, place < query_count, -1)
    tl.store(members + row * GROUP + tl.arange(0, GROUP), token)
    tl.store(places + head * query_count + rank, place, place < query_count)
    total = tl.sum(load_rows(head_rows(q, head, q_head, q_token, STRIDE_UNIT), token, cols, DIM).to(tl.float32), 0)
    tl.store(centres + row * WIDTH + cols, total * (scale / tl.minimum(query_count - group * GROUP, GROUP)))


@for_any_size
def describe_keys(
    k: tl.tensor, v: tl.tensor, key_bias: tl.tensor, slot_keys: tl.tensor, summaries: tl.tensor,
    covariances: tl.tensor, places: tl.tensor, traits: tl.tensor,
    k_head: int, k_token: int, v_head: int, v_token: int, heads_per_kv: int,
    query_count: int, key_count: int, segment_slots: int, is_square: int, own_shift: int, masked_keys: int, seed: int,
    scale: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Keys whose scores vary within a group, and values far from the mean, are worth more than the mean query says."""
    slots = SEGMENTS * segment_slots
    heads = tl.num_programs(0) // (slots // STEP)
    head, slot = tl.program_id(0) % heads, tl.program_id(0) // heads * STEP + tl.arange(0, STEP)
    cols, rank, key = tl.arange(0, WIDTH), rank_in(slot, segment_slots), tl.load(slot_keys + slot)

    k_rows = head_rows(k, head // heads_per_kv, k_head, k_token, STRIDE_UNIT)
    k_summary = read_summary(summaries, head, OF_K, cols, WIDTH)
    x, variance = load_standardised(k_rows, key, cols, k_summary, DIM), tl.zeros([STEP], tl.float32)
    covariance = covariances + (head * WIDTH + cols[:, None]) * WIDTH
    if WIDTH <= 128:
        variance = tl.sum(tl.dot(x, tl.load(covariance + cols[None, :])) * x, 1)
    else:
        for first in range(0, WIDTH, 32):
            some = first + tl.arange(0, 32)
            part = load_standardised(k_rows, key, some, read_summary(summaries, head, OF_K, some, WIDTH), DIM)
            variance += tl.sum(tl.dot(x, tl.load(covariance + some[None, :])) * part, 1)
    unit = scale * k_summary[1] * read_summary(summaries, head, OF_Q, cols, WIDTH)[1]

    v_mean, v_length = read_summary(summaries, head, OF_V, cols, WIDTH)
    value = load_rows(head_rows(v, head // heads_per_kv, v_head, v_token, STRIDE_UNIT), key, cols, DIM)
    value = (value.to(tl.float32) - v_mean[None, :]) * (1.0 / v_length)
    length = tl.minimum(tl.maximum(tl.sqrt(tl.sum(value * value, 1)), 1 / LENGTH_RANGE), LENGTH_RANGE)
    mask = tl.maximum(mask_of(key_bias, key, masked_keys) * LOG2_E, LOWEST_MASK)
    prior = variance * unit * unit * (VARIANCE_WEIGHT / LOG2_E / DIM) + tl.log2(length) + mask

    own = tl.where(is_square != 0, rank, tl.maximum(key, -1))
    places += head * query_count
    place = tl.load(places + own, (key >= 0) & (own < query_count), -GROUP)
    second = tl.load(places + own - own_shift, (own >= own_shift) & (own - own_shift < query_count), -GROUP)
    # Neighbours in the order are alike, so even spacing draws each kind of key in its due share.
    turn = tl.where(is_square != 0, place, rank).to(tl.uint32) * GOLDEN + seed.to(tl.uint32) * 2
    luck = tl.maximum(((turn >> 9).to(tl.float32) + 0.5) * 2**-23, LEAST_LUCK)

    is_exact, traits = rank >= key_count, traits + head.to(tl.int64) * TRAITS * slots + slot
    tl.store(traits + PRIOR * slots, tl.where(key < 0, float("-inf"), tl.where(is_exact, CERTAIN, prior)))
    tl.store(traits + LUCK * slots, luck)
    tl.store(traits + INVERSE_LENGTH * slots, tl.where(is_exact, 0.0, 1.0 / length))
    tl.store(traits + OWNER * slots, (place // GROUP).to(tl.float32))
    tl.store(traits + SECOND_OWNER * slots, (second // GROUP).to(tl.float32))


@triton.jit
def is_own(traits: tl.tensor, slots: tl.tensor, group: tl.tensor) -> tl.tensor:
    group = group.to(tl.float32)[:, None]
    return (tl.load(traits + OWNER * slots)[None, :] == group) | (
        tl.load(traits + SECOND_OWNER * slots)[None, :] == group
    )


@for_any_size
def sample_worths(
    k: tl.tensor, slot_keys: tl.tensor, summaries: tl.tensor, centres: tl.tensor, traits: tl.tensor,
    worths: tl.tensor, k_head: int, k_token: int, heads_per_kv: int, groups: int, key_count: int, segment_slots: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """For some groups and some sampled keys, less the mean key's score, so that float16 holds them."""
    sample, head = tl.program_id(0) * STEP + tl.arange(0, STEP), tl.program_id(2)
    group, cols = tl.program_id(1) * 64 + tl.arange(0, 64), tl.arange(0, WIDTH)
    slots, slot = SEGMENTS * segment_slots, slot_of(spread_sample(sample, LEVEL_SAMPLES, key_count), segment_slots)
    centre = tl.load(centres + (head * groups + group)[:, None] * WIDTH + cols[None, :], (group < groups)[:, None], 0.0)
    keys = load_rows(
        head_rows(k, head // heads_per_kv, k_head, k_token, STRIDE_UNIT), tl.load(slot_keys + slot), cols, DIM
    )
    traits += head.to(tl.int64) * TRAITS * slots + slot
    offset = tl.sum(centre.to(tl.float32) * read_summary(summaries, head, OF_K, cols, WIDTH)[0][None, :], 1)
    prior = tl.load(traits + PRIOR * slots)[None, :]
    worth = tl.minimum(tl.maximum(tl.dot(centre, keys.T) - offset[:, None] + prior, -6.0e4), 6.0e4)
    worth = tl.where(is_own(traits, slots, group) | (prior == float("-inf")), float("-inf"), worth)
    at = (head * groups + group).to(tl.int64)[:, None] * LEVEL_SAMPLES + sample[None, :]
    tl.store(worths + at, worth, (group < groups)[:, None])


@for_any_size
def find_levels(
    worths: tl.tensor, summaries: tl.tensor, centres: tl.tensor, levels: tl.tensor, wanted: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One group's level, such that the chances of the sampled keys add up to `wanted`."""
    head, cols = tl.program_id(1), tl.arange(0, WIDTH)
    row = head * tl.num_programs(0) + tl.program_id(0)
    worth = tl.load(worths + row.to(tl.int64) * LEVEL_SAMPLES + tl.arange(0, LEVEL_SAMPLES)).to(tl.float32)
    seen = worth > float("-inf")
    # With few keys visible, the level ends far below the sample, so that the keys outside it are certain too.
    low = tl.min(tl.where(seen, worth, 6.0e4), 0) - 32
    high = tl.max(worth, 0) + tl.log2(LEVEL_SAMPLES / wanted)
    if tl.sum(seen.to(tl.float32), 0) <= wanted:
        low = tl.where(high > low, low, -6.0e4)
        high = low
    while high - low > 1 / 32:
        middle = (low + high) / 2
        too_many = tl.sum(tl.exp2(tl.minimum(worth - middle, 0.0)), 0) > wanted
        low, high = tl.where(too_many, middle, low), tl.where(too_many, high, middle)
    offset = tl.sum(
        tl.load(centres + row * WIDTH + cols).to(tl.float32) * read_summary(summaries, head, OF_K, cols, WIDTH)[0], 0
    )
    tl.store(levels + row, (low + high) / 2 + offset)
