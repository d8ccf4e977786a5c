"""What planning learns about each head from samples: means, lengths, a basis, and the spread within groups."""

import triton
import triton.language as tl

from . import adaptive_constants
from .token_rows import GROUP, SAMPLES, as_float16, for_any_size, head_rows, load_finite, load_rows, scrambled, spread_sample

SKETCH = tl.constexpr(adaptive_constants.SKETCH)
BASIS_ROUNDS = tl.constexpr(adaptive_constants.BASIS_ROUNDS)
OUTLIER_DISTANCE = tl.constexpr(adaptive_constants.OUTLIER_DISTANCE)
OF_Q, OF_K, OF_V = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
COLUMNS = tl.constexpr(32)  # of a covariance, for one program


@for_any_size
def summarise_heads(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, queries: tl.tensor, keys: tl.tensor, summaries: tl.tensor,
    q_head: int, q_token: int, k_head: int, k_token: int, v_head: int, v_token: int, heads_per_kv: int,
    query_count: int, key_count: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """The mean of one head's q, k or v, and behind it their typical distance from that mean."""
    head, which, cols = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    is_q, is_k = which == OF_Q, which == OF_K
    x, tokens = tl.where(is_q, q, tl.where(is_k, k, v)), tl.where(is_q, queries, keys)
    head_stride = tl.where(is_q, q_head, tl.where(is_k, k_head, v_head))
    token_stride = tl.where(is_q, q_token, tl.where(is_k, k_token, v_token))
    rows = head_rows(x, tl.where(is_q, head, head // heads_per_kv), head_stride, token_stride, STRIDE_UNIT)
    total, squares, count = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32), 0.0
    for first in range(0, SAMPLES, STEP):
        ranks = spread_sample(first + tl.arange(0, STEP), SAMPLES, tl.where(is_q, query_count, key_count))
        token = tl.load(tokens + ranks)
        sample = load_finite(rows, token, cols, DIM)
        total += tl.sum(sample, 0)
        squares += tl.sum(sample * sample, 0)
        count += tl.sum((token >= 0).to(tl.float32), 0)
    mean, squares = total / tl.maximum(count, 1.0), squares / tl.maximum(count, 1.0)
    variance = tl.maximum(tl.sum(squares - mean * mean, 0), tl.sum(squares, 0) * 1e-6)
    summary = summaries + (head * 3 + which) * 2 * WIDTH
    tl.store(summary + cols, mean)
    tl.store(summary + WIDTH, tl.sqrt(variance) + 1e-18)


@triton.jit
def read_summary(
    summaries: tl.tensor, head: tl.tensor, which: tl.constexpr, cols: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    summary = summaries + (head * 3 + which) * 2 * WIDTH
    return tl.load(summary + cols), tl.load(summary + WIDTH)


@triton.jit
def load_standardised(
    rows: tl.tuple, tokens: tl.tensor, cols: tl.tensor, summary: tl.tuple, DIM: tl.constexpr
) -> tl.tensor:
    """Less their mean, and with a typical length of 1."""
    mean, length = summary
    x = (load_finite(rows, tokens, cols, DIM) - mean[None, :]) * (1.0 / length)
    return as_float16(tl.where((tokens >= 0)[:, None], x, 0.0))


@triton.jit
def load_centred(rows: tl.tuple, tokens: tl.tensor, cols: tl.tensor, mean: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """For passes over all tokens. In their own dtype that takes half an instruction for each number."""
    x = load_rows(rows, tokens, cols, DIM)
    return x - mean.to(x.dtype)[None, :]


@triton.jit
def times_covariance(side: tl.tuple, matrix: tl.tensor, DIM: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The covariance is never formed: at heads of 256 it would not fit."""
    rows, tokens, count, summary = side
    factor, product = matrix.to(tl.float16), tl.zeros(matrix.shape, tl.float32)
    for first in range(0, SAMPLES, STEP):
        token = tl.load(tokens + spread_sample(first + tl.arange(0, STEP), SAMPLES, count))
        x = load_standardised(rows, token, tl.arange(0, matrix.shape[0]), summary, DIM)
        product = tl.dot(x.T, tl.dot(x, factor).to(tl.float16), product)
    return product * (1.0 / SAMPLES)


@triton.jit
def orthonormal(basis: tl.tensor, image: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    """Gram-Schmidt in the metric that turns `basis` into `image`. Returns the new image.

    A column of which less than `FLOOR` is left holds only rounding errors, and becomes zeros.
    """
    columns = tl.arange(0, SKETCH)
    floors = tl.sum(basis * image, 0) * FLOOR + 1e-30
    for column in range(SKETCH):
        here = columns == column
        b, w = tl.sum(tl.where(here[None, :], basis, 0.0), 1), tl.sum(tl.where(here[None, :], image, 0.0), 1)
        overlaps = tl.sum(w[:, None] * basis, 0)
        square = tl.sum(tl.where(here & (overlaps > floors), overlaps, 0.0), 0)
        inverse = tl.where(square > 0, 1.0 / tl.sqrt(tl.maximum(square, 1e-30)), 0.0)
        shares = tl.where(columns > column, overlaps * inverse * inverse, 0.0)[None, :]
        basis -= b[:, None] * shares
        image = tl.where(here[None, :], w[:, None] * inverse, image - w[:, None] * shares)
    return image


@for_any_size
def find_bases(
    q: tl.tensor, k: tl.tensor, queries: tl.tensor, keys: tl.tensor, summaries: tl.tensor, bases: tl.tensor,
    q_head: int, q_token: int, k_head: int, k_token: int, heads_per_kv: int, query_count: int, key_count: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """The directions in which one head's queries differ most, as the keys see them, by subspace iteration."""
    head, cols = tl.program_id(0), tl.arange(0, WIDTH)
    q_rows = head_rows(q, head, q_head, q_token, STRIDE_UNIT)
    k_rows = head_rows(k, head // heads_per_kv, k_head, k_token, STRIDE_UNIT)
    q_side = q_rows, queries, query_count, read_summary(summaries, head, OF_Q, cols, WIDTH)
    k_side = k_rows, keys, key_count, read_summary(summaries, head, OF_K, cols, WIDTH)
    at = cols[:, None] * SKETCH + tl.arange(0, SKETCH)[None, :]
    basis = tl.where(scrambled(at) % 2 == 0, 0.125, -0.125)
    image = basis
    for turn in range(BASIS_ROUNDS + 1):
        if turn > 0:
            basis = times_covariance(q_side, image / (tl.max(tl.abs(image), 0)[None, :] + 1e-30), DIM, STEP)
            basis = orthonormal(basis, basis, 1e-10)
        image = times_covariance(k_side, basis, DIM, STEP)
    tl.store(bases + head * WIDTH * SKETCH + at, as_float16(orthonormal(basis, image, 1e-3)))


@for_any_size
def measure_spread(
    q: tl.tensor, k: tl.tensor, queries: tl.tensor, keys: tl.tensor, summaries: tl.tensor,
    order: tl.tensor, order_by_place: tl.tensor, covariances: tl.tensor, spreads: tl.tensor,
    q_head: int, q_token: int, k_head: int, k_token: int, heads_per_kv: int, query_count: int, key_count: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Some columns of the covariance of queries about their group's mean, and their part of the scores' variance.

    It is taken from pairs, and for either order: the head's own, then that by place.
    """
    head, by_place, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    cols, some = tl.arange(0, WIDTH), part * COLUMNS + tl.arange(0, COLUMNS)
    ranks = tl.where(by_place == 1, order_by_place, order + head * query_count)
    rows = head_rows(q, head, q_head, q_token, STRIDE_UNIT)
    unit = 1.0 / read_summary(summaries, head, OF_Q, cols, WIDTH)[1]
    covariance = tl.zeros([WIDTH, COLUMNS], tl.float32)
    for first in range(0, SAMPLES, STEP):
        place = spread_sample(first + tl.arange(0, STEP), SAMPLES, query_count)
        partner = tl.minimum(place ^ (1 + place * 37 % (GROUP - 1)), query_count - 1)
        a, b = tl.load(queries + tl.load(ranks + place)), tl.load(queries + tl.load(ranks + partner))
        whole = (load_finite(rows, a, cols, DIM) - load_finite(rows, b, cols, DIM)) * unit
        slim = (load_finite(rows, a, some, DIM) - load_finite(rows, b, some, DIM)) * unit
        distance = tl.sqrt(tl.sum(whole * whole, 1))
        apart = tl.maximum(tl.sum((distance > 0).to(tl.float32), 0), 1.0)
        typical = tl.exp2(tl.sum(tl.log2(tl.where(distance > 0, distance, 1.0)), 0) / apart)
        cut = tl.minimum(typical * OUTLIER_DISTANCE / (distance + 1e-30), 1.0)  # or a few long queries would rule
        covariance = tl.dot(as_float16(whole * cut[:, None]).T, as_float16(slim * cut[:, None]), covariance)
    columns = as_float16(covariance * (DIM / (2 * SAMPLES)))  # times DIM, for the diagonal to be about 1
    if by_place == 0:
        tl.store(covariances + (head * WIDTH + cols[:, None]) * WIDTH + some[None, :], columns)

    rows, spread = (
        head_rows(k, head // heads_per_kv, k_head, k_token, STRIDE_UNIT),
        tl.zeros([STEP], tl.float32),
    )
    for first in range(0, SAMPLES // 4, STEP):
        token = tl.load(keys + spread_sample(first + tl.arange(0, STEP), SAMPLES // 4, key_count))
        sample = load_standardised(rows, token, cols, read_summary(summaries, head, OF_K, cols, WIDTH), DIM)
        sample_part = load_standardised(rows, token, some, read_summary(summaries, head, OF_K, some, WIDTH), DIM)
        spread += tl.sum(tl.dot(sample, columns) * sample_part, 1)
    tl.store(spreads + (head * 2 + by_place) * (WIDTH // COLUMNS) + part, tl.sum(spread, 0))
