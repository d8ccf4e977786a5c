"""Block-list attention for Hopper, in Triton's Gluon dialect. `block_table` describes its input.

One warp streams key and value blocks through a ring in shared memory. Two warp groups take 64 queries each, and overlap
a block's softmax with the previous block's value product; plain Triton cannot express that overlap.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from . import block_table
from .block_table import HEAD_ROW, ITEM_HEADER
from .softmax import LOWEST_PEAK

BLOCK = gl.constexpr(128)  # queries of an item, and keys of a block
HALF = gl.constexpr(64)  # queries of a warp group
SCORES = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16-byte accesses along a token

locate_item = gluon.jit(block_table.locate_item.fn)
read_item = gluon.jit(block_table.read_item.fn)


@gluon.jit
def stream_blocks(
    packed_k: gl.tensor, packed_v: gl.tensor, ring: gl.tuple, starts: gl.tensor, blocks: gl.tensor,
    head_row: gl.tensor,
) -> None:  # fmt: skip
    k_ring, v_ring, k_full, v_full, k_free, v_free, _turn = ring
    STAGES: gl.constexpr = k_ring.shape[0]
    BYTES: gl.constexpr = BLOCK * k_ring.shape[2] * 2
    for i in range(blocks):
        row = head_row + gl.load(starts + i)
        stage = i % STAGES
        phase = ((i // STAGES) & 1) ^ 1
        mbarrier.wait(k_free.index(stage), phase)
        mbarrier.expect(k_full.index(stage), BYTES)
        tma.async_copy_global_to_shared(packed_k, [row, 0], k_full.index(stage), k_ring.index(stage))
        mbarrier.wait(v_free.index(stage), phase)
        mbarrier.expect(v_full.index(stage), BYTES)
        tma.async_copy_global_to_shared(packed_v, [row, 0], v_full.index(stage), v_ring.index(stage))


@gluon.jit
def block_bias(lists: gl.tuple, packed_bias: gl.tensor, i: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """The start value of a block's scores. Going in through the accumulator, the bias needs no registers of its own."""
    starts, bits, whole, _unbiased, _blocks = lists
    key = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))
    word = gl.full([BLOCK], -1, gl.int32, gl.SliceLayout(0, SCORES))
    for w in gl.static_range(BLOCK // 32):
        word = gl.where(key // 32 == w, gl.load(bits + (i - whole) * (BLOCK // 32) + w, i >= whole, -1), word)
    bias = gl.load(packed_bias + gl.load(starts + i) + key) * (1.0 / scale)
    bias = gl.where((word >> (key % 32)) & 1 != 0, bias, float("-inf"))
    return gl.broadcast(bias[None, :], gl.zeros([HALF, BLOCK], gl.float32, SCORES))[0]


@gluon.jit
def absorb_block(
    state: gl.tuple, queries: gl.tensor, ring: gl.tuple, i: gl.tensor, bias: gl.tensor, scale: gl.tensor,
    BIASED: gl.constexpr, GROUP: gl.constexpr, TURNS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Score block `i` and take its softmax, while the tensor cores multiply the weights of block `i - 1`."""
    acc, weights, peak, total = state
    k_ring, v_ring, k_full, v_full, k_free, v_free, turn = ring
    STAGES: gl.constexpr = k_ring.shape[0]
    now = i % STAGES
    before = (i - 1) % STAGES
    mbarrier.wait(k_full.index(now), (i // STAGES) & 1)
    if TURNS:
        mbarrier.wait(turn.index(GROUP), (i + GROUP) & 1)
    scoring = warpgroup_mma(queries, k_ring.index(now).permute((1, 0)), bias, use_acc=BIASED, is_async=True)
    mbarrier.wait(v_full.index(before), ((i - 1) // STAGES) & 1)
    summing = warpgroup_mma(weights, v_ring.index(before), acc, is_async=True)
    if TURNS:
        mbarrier.arrive(turn.index(1 - GROUP))
    scores = warpgroup_mma_wait(1, deps=[scoring])
    mbarrier.arrive(k_free.index(now))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    powers = gl.exp2(scores * scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    total = total * decay + gl.sum(powers, 1)
    acc, weights = warpgroup_mma_wait(0, deps=[summing, weights])
    mbarrier.arrive(v_free.index(before))
    acc = acc * gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout))[:, None]
    return acc, gl.convert_layout(powers.to(weights.dtype), weights.type.layout), new_peak, total


@gluon.jit
def attend_half(
    tensors: gl.tuple, staging: gl.tensor, ring: gl.tuple, lists: gl.tuple, scale: gl.tensor,
    GROUP: gl.constexpr, Q_REGISTERS: gl.constexpr, TURNS: gl.constexpr,
) -> None:  # fmt: skip
    q, q_token, out, out_token, positions, packed_bias = tensors
    k_ring, v_ring, k_full, v_full, k_free, _v_free, _turn = ring
    _starts, _bits, _whole, unbiased, blocks = lists
    STAGES: gl.constexpr = k_ring.shape[0]
    DIM: gl.constexpr = k_ring.shape[2]
    ACC: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, DIM, 16])
    positions += GROUP * HALF + gl.arange(0, HALF, gl.SliceLayout(1, ROWS))
    cols = gl.arange(0, DIM, gl.SliceLayout(0, ROWS))[None, :]
    buffer = staging.index(GROUP)

    token = gl.load(positions).to(gl.int64)[:, None]
    buffer.store(gl.load(q + token * q_token * 8 + cols, token >= 0, 0.0))
    if Q_REGISTERS:
        queries = buffer.load(gl.DotOperandLayout(operand_index=0, parent=SCORES, k_width=2))
    else:
        fence_async_shared()
        queries = buffer

    bias = block_bias(lists, packed_bias, 0, scale)
    mbarrier.wait(k_full.index(0), 0)
    scores = warpgroup_mma(queries, k_ring.index(0).permute((1, 0)), bias)
    mbarrier.arrive(k_free.index(0))
    peak = gl.maximum(gl.max(scores, 1) * scale, LOWEST_PEAK)
    powers = gl.exp2(scores * scale - peak[:, None])
    weights = gl.convert_layout(powers.to(k_ring.dtype), gl.DotOperandLayout(operand_index=0, parent=ACC, k_width=2))
    state = (gl.zeros([HALF, DIM], gl.float32, ACC), weights, peak, gl.sum(powers, 1))

    unused = gl.zeros([HALF, BLOCK], gl.float32, SCORES)
    for i in range(1, unbiased):
        state = absorb_block(state, queries, ring, i, unused, scale, False, GROUP, TURNS)
    for i in range(gl.maximum(unbiased, 1), blocks):
        state = absorb_block(
            state, queries, ring, i, block_bias(lists, packed_bias, i, scale), scale, True, GROUP, TURNS
        )

    acc, weights, peak, total = state
    last = blocks - 1
    token = gl.load(positions, volatile=True).to(gl.int64)[:, None]  # read again, to hold no registers in the loops
    mbarrier.wait(v_full.index(last % STAGES), (last // STAGES) & 1)
    acc = warpgroup_mma(weights, v_ring.index(last % STAGES), acc)
    share = gl.convert_layout(1.0 / gl.where(total == 0, 1.0, total), gl.SliceLayout(1, ACC))
    buffer.store((acc * share[:, None]).to(k_ring.dtype))
    gl.store(out + token * out_token * 8 + cols, buffer.load(ROWS), token >= 0)


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit(
    do_not_specialize=[
        "limits", "q_head", "q_token", "out_head", "out_token", "rows", "slots", "long_items", "other_items",
    ]
)  # fmt: skip
def attend_blocks(
    q: gl.tensor, out: gl.tensor, packed_k: gl.tensor, packed_v: gl.tensor, packed_bias: gl.tensor,
    heads: gl.tensor, tables: gl.tensor, limits: gl.tensor,
    q_head: gl.tensor, q_token: gl.tensor, out_head: gl.tensor, out_token: gl.tensor,
    rows: gl.tensor, slots: gl.tensor, long_items: gl.tensor, other_items: gl.tensor, scale: gl.tensor,
    DIM: gl.constexpr, STAGES: gl.constexpr, Q_REGISTERS: gl.constexpr, TURNS: gl.constexpr,
) -> None:  # fmt: skip
    """One item of one head. Strides count units of 8 elements."""
    slot, index = locate_item(gl.program_id(0), slots, long_items, other_items)
    head = gl.load(heads + slot * HEAD_ROW).to(gl.int64)
    table = tables + gl.load(heads + slot * HEAD_ROW + 1)
    if index < gl.load(heads + slot * HEAD_ROW + 2):
        item = table + index * (ITEM_HEADER + BLOCK)
        lists = read_item(table, item, limits)
        tensors = (
            q + head * q_head * 8,
            q_token,
            out + head * out_head * 8,
            out_token,
            item + ITEM_HEADER,
            packed_bias,
        )
        staging = gl.allocate_shared_memory(packed_k.dtype, [2, HALF, DIM], packed_k.layout)
        ring = (
            gl.allocate_shared_memory(packed_k.dtype, [STAGES, BLOCK, DIM], packed_k.layout),
            gl.allocate_shared_memory(packed_v.dtype, [STAGES, BLOCK, DIM], packed_v.layout),
            make_barriers(STAGES, 1),
            make_barriers(STAGES, 1),
            make_barriers(STAGES, 2),
            make_barriers(STAGES, 2),
            make_barriers(2, 1),
        )
        gl.warp_specialize(
            [
                (attend_half, (tensors, staging, ring, lists, scale, gl.constexpr(0), Q_REGISTERS, TURNS)),
                (attend_half, (tensors, staging, ring, lists, scale, gl.constexpr(1), Q_REGISTERS, TURNS)),
                (stream_blocks, (packed_k, packed_v, ring, lists[0], lists[4], slot * rows)),
            ],
            [4, 1],
            [240, 24],
        )
