"""The inner loop that the dense and the block-list kernel share: online softmax, in powers of two."""

import triton
import triton.language as tl

# Finite, so that a block with no visible key gives weights of zero instead of NaN.
LOWEST_PEAK = tl.constexpr(-3.0e38)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def start_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    return acc, tl.full([ROWS], LOWEST_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def absorb_block(
    acc: tl.tensor, peak: tl.tensor, total: tl.tensor, scores: tl.tensor, row_scale: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """Take in one block of keys, whose logits are `scores * row_scale`.

    The scale, which must be positive, is applied after the maximum: it then fuses with the subtraction.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1) * row_scale)
    weights = tl.exp2(scores * row_scale[:, None] - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None])
    return acc, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def finish_softmax(acc: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A row that saw no key has a total of zero, and comes out as zeros."""
    return acc * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
