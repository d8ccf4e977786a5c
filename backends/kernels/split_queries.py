"""Groups of similar queries: project them on a few directions, and halve them again and again.

An order lists a head's ordinary queries by rank. Node `j` of level `l` holds its groups from `j * groups >> l` on.
"""

import triton
import triton.language as tl

from . import adaptive_constants
from .head_statistics import COLUMNS, OF_Q, SKETCH, load_centred, read_summary
from .token_rows import GROUP, as_float16, for_any_size, head_rows, spread_sample

SPLIT_SAMPLES = tl.constexpr(adaptive_constants.SPLIT_SAMPLES)
POWER_ROUNDS = tl.constexpr(adaptive_constants.POWER_ROUNDS)
MEANS_ROUNDS = tl.constexpr(adaptive_constants.MEANS_ROUNDS)
POSITION_BITS = tl.constexpr(8)  # along a cut's direction, over 1.5 standard deviations to either side


@for_any_size
def sketch_queries(
    q: tl.tensor, queries: tl.tensor, summaries: tl.tensor, bases: tl.tensor, points: tl.tensor,
    q_head: int, q_token: int, query_count: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Heads run side by side, as they lie in memory."""
    heads = tl.num_programs(0) // tl.cdiv(query_count, STEP)
    head, rank = tl.program_id(0) % heads, tl.program_id(0) // heads * STEP + tl.arange(0, STEP)
    cols, axes = tl.arange(0, WIDTH), tl.arange(0, SKETCH)[None, :]
    token = tl.load(queries + rank, rank < query_count, -1)
    mean, length = read_summary(summaries, head, OF_Q, cols, WIDTH)
    x = load_centred(head_rows(q, head, q_head, q_token, STRIDE_UNIT), token, cols, mean, DIM)
    point = tl.dot(x, tl.load(bases + (head * WIDTH + cols[:, None]) * SKETCH + axes).to(x.dtype))
    at = (head.to(tl.int64) * query_count + rank)[:, None] * SKETCH + axes
    tl.store(points + at, as_float16(point * (16 / length)), (rank < query_count)[:, None])


@triton.jit
def cut_direction(sample: tl.tensor) -> tl.tuple:
    """From the mean of one half of a centred sample to that of the other, and the sample's deviation along it."""
    lengths = tl.sum(sample * sample, 1)
    weights = (lengths == tl.max(lengths, 0)).to(tl.float32)
    direction, deviation = tl.zeros([SKETCH], tl.float32), 0.0
    for turn in range(POWER_ROUNDS + MEANS_ROUNDS + 1):
        direction = tl.sum(sample * weights[:, None], 0)
        direction *= 1.0 / (tl.max(tl.abs(direction), 0) + 1e-30)
        weights = tl.sum(sample * direction[None, :], 1)
        deviation = tl.sqrt(tl.sum(weights * weights, 0) * (1.0 / SPLIT_SAMPLES)) + 1e-20
        if turn >= POWER_ROUNDS:
            median = 0.0
            for step in tl.static_range(4):
                above = tl.sum((weights > median).to(tl.int32), 0)
                median += tl.where(2 * above > SPLIT_SAMPLES, deviation, -deviation) * (0.4 / 2**step)
            weights = (weights > median).to(tl.float32)
    return direction, deviation


@triton.jit
def ranks_at(order: tl.tensor, place: tl.tensor, end: tl.tensor, level: tl.tensor) -> tl.tensor:
    return tl.where(level == 0, place, tl.load(order + place, place < tl.where(level == 0, 0, end), 0))


@for_any_size
def halve_nodes(
    points: tl.tensor, order: tl.tensor, new_order: tl.tensor, positions: tl.tensor, query_count: int, level: int,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Cut one node at a whole number of groups. Either side keeps its order, so no sort is needed."""
    node, head = tl.program_id(0), tl.program_id(1).to(tl.int64) * query_count
    groups = tl.cdiv(query_count, GROUP)
    start, end = (node * groups >> level) * GROUP, tl.minimum(((node + 1) * groups >> level) * GROUP, query_count)
    if start >= end:
        return
    lower_size = ((2 * node + 1) * groups >> (level + 1)) * GROUP - start
    points, order, new_order, positions = points + head * SKETCH, order + head, new_order + head, positions + head
    lane, axes = tl.arange(0, STEP), tl.arange(0, SKETCH)[None, :]
    if lower_size == 0:  # a single group
        for first in range(start, end, STEP):
            tl.store(new_order + first + lane, ranks_at(order, first + lane, end, level), first + lane < end)
        return

    picked = ranks_at(order, start + spread_sample(tl.arange(0, SPLIT_SAMPLES), SPLIT_SAMPLES, end - start), end, level)
    sample = tl.load(points + picked[:, None] * SKETCH + axes).to(tl.float32)
    mean = tl.sum(sample, 0) * (1.0 / SPLIT_SAMPLES)
    direction, deviation = cut_direction(sample - mean[None, :])
    direction *= (2**POSITION_BITS / 3) / deviation
    origin = tl.sum(mean * direction, 0) - 2 ** (POSITION_BITS - 1)
    for first in range(start, end, STEP):
        place = first + lane
        point = tl.load(
            points + ranks_at(order, place, end, level)[:, None] * SKETCH + axes, (place < end)[:, None], 0.0
        )
        position = tl.sum(point.to(tl.float32) * direction[None, :], 1) - origin
        position = tl.where(position > 0, tl.minimum(position, 2**POSITION_BITS - 1), 0.0)  # NaN too has its place
        tl.store(positions + place, position.to(tl.int32), place < end)
    tl.debug_barrier()

    cut, below = 0, 0  # the highest position with no more than the lower side's queries below it
    for bit in range(POSITION_BITS):
        trial, counts = cut + (2 ** (POSITION_BITS - 1) >> bit), tl.zeros([STEP], tl.int32)
        for first in range(start, end, STEP):
            counts += (tl.load(positions + first + lane, first + lane < end, 255).to(tl.int32) < trial).to(tl.int32)
        count = tl.sum(counts, 0)
        cut, below = tl.where(count <= lower_size, trial, cut), tl.where(count <= lower_size, count, below)

    ties_wanted, belows_seen, ties_seen = lower_size - below, 0, 0
    for first in range(start, end, STEP):
        place = first + lane
        side = tl.load(positions + place, place < end, 255).to(tl.int32) - cut
        kinds = (side < 0).to(tl.int32) + ((side == 0).to(tl.int32) << 16)  # two counts for one scan
        seen, total = tl.cumsum(kinds, 0), tl.sum(kinds, 0)
        ties = ties_seen + (seen >> 16)
        lower = belows_seen + (seen & 0xFFFF) + tl.minimum(ties, ties_wanted)
        is_lower = (side < 0) | ((side == 0) & (ties <= ties_wanted))
        target = tl.where(is_lower, start + lower - 1, place + lower_size - lower)
        tl.store(new_order + target, ranks_at(order, place, end, level), place < end)
        belows_seen, ties_seen = belows_seen + (total & 0xFFFF), ties_seen + (total >> 16)


@for_any_size
def number_groups(
    order: tl.tensor, order_by_place: tl.tensor, spreads: tl.tensor, numbers: tl.tensor, query_count: int,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A head keeps its order, or takes that by place if those groups are tighter."""
    group, head = tl.program_id(0), tl.program_id(1)
    parts = head * 2 * (WIDTH // COLUMNS) + tl.arange(0, WIDTH // COLUMNS)
    by_place = tl.sum(tl.load(spreads + parts + WIDTH // COLUMNS) - tl.load(spreads + parts), 0) < 0
    place, first = group * GROUP + tl.arange(0, GROUP), head.to(tl.int64) * query_count
    real = place < query_count
    rank = tl.where(by_place, tl.load(order_by_place + place, real), tl.load(order + first + place, real))
    tl.store(order + first + place, rank, real)
    tl.store(numbers + first + rank, group, real)
