"""The 8-bit inner loop that tiles and key lists share: int8 scores, and value products that are summed in float16.

RTX cards multiply int8 four times as fast as they sum in float32, and sum in float16 twice as fast.

Queries and keys get the same rotation, which keeps their scores and spreads outlier channels. Keys lose their mean
first, which softmax ignores. Each row then has its own step, so a sink's long key coarsens no other.

Float16 sums have two levels. The near one takes `NEAR_KEYS` keys and costs half the registers of float32. The far one
is the weighted mean of the near ones. Values are scaled so that neither can overflow, whatever bfloat16 held.
"""

import triton
import triton.language as tl

from .softmax import LOWEST_PEAK
from .token_rows import for_any_size, head_rows, load_rows, mask_of, scrambled, spread_sample

NEAR_KEYS = tl.constexpr(1024)
LARGEST_VALUE = tl.constexpr(32.0)
ROTATED = tl.constexpr(64)  # channels that are mixed together
MEAN_SAMPLES = tl.constexpr(512)
# A sum that starts from these bits can be read as a float32 that is larger by this much, with no conversion.
OFFSET, OFFSET_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


@triton.jit
def rotated(x: tl.tensor) -> tl.tensor:
    """By a Hadamard matrix with scrambled signs, in float32."""
    SIZE: tl.constexpr = ROTATED if x.shape[1] > ROTATED else x.shape[1]
    i = tl.arange(0, SIZE)
    parity = i[:, None] & i[None, :]
    for shift in tl.static_range(3):
        parity ^= parity >> (4 >> shift)
    signs = tl.where((parity ^ scrambled(i).to(tl.int32)[:, None]) & 1 == 0, 1.0, -1.0).to(x.dtype)
    return tl.dot(x.reshape(x.numel // SIZE, SIZE), signs).reshape(x.shape) * SIZE**-0.5


@triton.jit
def quantized(x: tl.tensor) -> tl.tuple:
    """Rows in int8, and their steps. A plain cast would truncate, which doubles the error."""
    step = tl.maximum(tl.max(tl.abs(x), 1), 1e-20) * (1 / 127) + tl.sum(x * 0, 1)  # a NaN must still show
    x *= (1.0 / step)[:, None]
    return (x + tl.where(x < 0, -0.5, 0.5)).to(tl.int8), step


@triton.jit
def prepared(keys: tl.tensor, values: tl.tensor, visible: tl.tensor, ranges: tl.tensor) -> tl.tuple:
    """Keys as they are quantized, and values as they are stored. `ranges` is one head's row of `measure_ranges`."""
    mean = tl.load(ranges + tl.arange(0, keys.shape[1])).to(keys.dtype)
    centred = tl.where(visible[:, None], keys - mean[None, :], 0.0).to(keys.dtype)
    return rotated(centred), values.to(tl.float32) * (1.0 / value_unit(ranges, keys.shape[1]))


@triton.jit
def value_unit(ranges: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.load(ranges + WIDTH), 1e-20) * (1 / LARGEST_VALUE)


@for_any_size
def measure_ranges(
    k: tl.tensor, v: tl.tensor, key_bias: tl.tensor, ranges: tl.tensor,
    k_head: int, k_token: int, v_head: int, v_token: int, kv_heads: int, all_keys: int, masked_keys: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, STRIDE_UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """Into a row of zeros for each head: a sample's mean key, then the largest value. A program takes 128 values."""
    head, block, cols = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads, tl.arange(0, WIDTH)
    ranges += head * 2 * WIDTH
    rows, largest = head_rows(v, head, v_head, v_token, STRIDE_UNIT), 0.0
    for first in tl.static_range(0, 128, 64):
        key = block * 128 + first + tl.arange(0, 64)
        key = tl.where((key < all_keys) & (mask_of(key_bias, key, masked_keys) != float("-inf")), key, -1)
        largest = tl.maximum(largest, tl.max(tl.max(tl.abs(load_rows(rows, key, cols, DIM).to(tl.float32)), 1), 0))
    tl.atomic_max((ranges + WIDTH).to(tl.pointer_type(tl.int32)), largest.to(tl.int32, bitcast=True), sem="relaxed")
    if block == 0:
        k_rows, total, count = head_rows(k, head, k_head, k_token, STRIDE_UNIT), tl.zeros([WIDTH], tl.float32), 0.0
        for start in range(0, MEAN_SAMPLES, 64):
            sample = spread_sample(start + tl.arange(0, 64), MEAN_SAMPLES, all_keys)
            visible = mask_of(key_bias, sample, masked_keys) != float("-inf")
            total += tl.sum(load_rows(k_rows, tl.where(visible, sample, -1), cols, DIM).to(tl.float32), 0)
            count += tl.sum(visible.to(tl.float32), 0)
        tl.store(ranges + cols, total / tl.maximum(count, 1.0))


@triton.jit
def carried(sums: tl.tensor) -> tl.tensor:
    """Two float16 to a word. Carried round a loop one by one, each would take a register and be paired again."""
    if sums.dtype == tl.float16:
        low, high = tl.split(sums.to(tl.uint16, bitcast=True).reshape(sums.shape[0], sums.shape[1] // 2, 2))
        sums = low.to(tl.uint32) | high.to(tl.uint32) << 16
    return sums


@triton.jit
def opened(sums: tl.tensor) -> tl.tensor:
    if sums.dtype == tl.uint32:
        halves = tl.join(sums.to(tl.uint16), (sums >> 16).to(tl.uint16))
        sums = halves.reshape(sums.shape[0], sums.shape[1] * 2).to(tl.float16, bitcast=True)
    return sums


IS_COMPILED = tl.constexpr(isinstance(opened, triton.JITFunction))  # Triton's interpreter runs no assembly


@triton.jit
def decayed(sums: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """Left to itself, the compiler swaps each pair of float16 before the product, and back after it."""
    factors = decay.to(sums.dtype)[:, None]
    if sums.dtype == tl.float16 and IS_COMPILED:
        sums = tl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [sums, factors], tl.float16, True, 2)
    else:
        sums *= factors
    return sums


@triton.jit
def start_sums(ROWS: tl.constexpr, WIDTH: tl.constexpr, HALF_SUMS: tl.constexpr) -> tl.tuple:
    """The near sums, peak and total, then the far ones. Without `HALF_SUMS` the near ones are all there is."""
    peak, total = tl.full([ROWS], LOWEST_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH // 2], tl.uint32) if HALF_SUMS else tl.zeros([ROWS, WIDTH], tl.float32)
    return sums, peak, total, sums, peak, total


@triton.jit
def joined_sums(state: tl.tuple) -> tl.tuple:
    """The mean of all values so far in float32, and their total weight. It is zeros for a row that saw no key."""
    near, peak, total, far, far_peak, far_total = state
    far_total *= tl.exp2(far_peak - peak)
    total += far_total
    inverse = 1.0 / tl.where(total == 0, 1.0, total)
    mean = opened(near).to(tl.float32) * inverse[:, None]
    if near.dtype == tl.uint32:
        mean += opened(far).to(tl.float32) * (far_total * inverse)[:, None]
    return mean, total


@triton.jit
def absorb_int8(
    state: tl.tuple, queries: tl.tuple, keys: tl.tensor, key_steps: tl.tensor, bias: tl.tensor, values: tl.tensor,
    block: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Take in block number `block`. `queries` is int8 rows, and their steps times the scale."""
    near, peak, total, far, far_peak, far_total = state
    rows, row_scale = queries
    start = tl.full([rows.shape[0], keys.shape[0]], OFFSET_BITS, tl.int32)
    scores = tl.dot(rows, keys.T, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)
    scores = scores * key_steps[None, :] - (key_steps * OFFSET)[None, :]
    if bias is not None:
        scores, row_scale = scores * row_scale[:, None] + bias[None, :], tl.full(row_scale.shape, 1.0, tl.float32)
    new_peak = tl.maximum(peak, tl.max(scores, 1) * row_scale)
    weights, decay, peak = tl.exp2(scores * row_scale[:, None] - new_peak[:, None]), tl.exp2(peak - new_peak), new_peak
    total = total * decay + tl.sum(weights, 1)
    sums = opened(near)
    near = carried(tl.dot(weights.to(tl.float16), values, decayed(sums, decay), out_dtype=sums.dtype))
    if near.dtype == tl.uint32:  # noqa: SIM102, settled when compiling
        if tl.cast(block + 1, tl.uint32) % (NEAR_KEYS // keys.shape[0]) == 0:
            mean, far_total = joined_sums((near, peak, total, far, far_peak, far_total))
            near, total, far, far_peak = tl.zeros_like(near), tl.zeros_like(total), carried(mean.to(tl.float16)), peak
    return near, peak, total, far, far_peak, far_total
