"""The inner loop that the kernels share: online softmax, in powers of two.

Softmax subtracts a peak only to keep its weights in range, and bfloat16 has the range of float32. So with `FIXED_PEAK`
the first block's peak serves for all blocks, and the loop neither tracks a maximum nor rescales. It cannot lie above
the true peak, so nothing that matters underflows. Queries that overflow, which takes a score about 90 above the first
block's highest, are computed again with a moving peak. The result is exact either way.
"""

import triton
import triton.language as tl

# Finite, so that a block with no visible key gives weights of zero instead of NaN.
LOWEST_PEAK = tl.constexpr(-3.0e38)
HEADROOM = tl.constexpr(32.0)  # added to a fixed peak, since its risk is all on one side
LARGEST_SUM = tl.constexpr(1.0e37)  # leaves room for a reciprocal; infinity and NaN fail the comparison too
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def start_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    return acc, tl.full([ROWS], LOWEST_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def absorb_block(
    acc: tl.tensor, peak: tl.tensor, total: tl.tensor, scores: tl.tensor, row_scale: tl.tensor, values: tl.tensor,
    FIXED_PEAK: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Take in one block of keys, whose logits are `scores * row_scale`.

    The scale, which must be positive, is applied after the maximum: it then fuses with the subtraction.
    """
    if not FIXED_PEAK:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * row_scale)
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
    weights = tl.exp2(scores * row_scale[:, None] - peak[:, None])
    if not FIXED_PEAK:
        acc *= decay[:, None]
        total *= decay
    return tl.dot(weights.to(values.dtype), values, acc), peak, total + tl.sum(weights, 1)


@triton.jit
def overflowed(acc: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(tl.sum(tl.abs(acc), 1) + total < LARGEST_SUM, 0, 1), 0) != 0


@triton.jit
def finish_softmax(acc: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A row that saw no key has a total of zero, and comes out as zeros."""
    return acc * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
