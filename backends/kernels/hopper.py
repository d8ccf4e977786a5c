"""Block-list attention for Hopper, in Triton's Gluon dialect. `block_table` describes its input.

One warp streams key and value blocks through a ring in shared memory. Two warp groups take 64 queries each, and overlap
a block's softmax with the previous block's value product; plain Triton cannot express that overlap.
`softmax` explains `FIXED_PEAK`.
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
from .hopper_registers import as_operand, computed_now, decay_rows, paired, scale_rows
from .softmax import HEADROOM, LARGEST_SUM, LOWEST_PEAK

BLOCK = gl.constexpr(128)  # queries of an item, and keys of a block
HALF = gl.constexpr(64)  # queries of a warp group
STAGES = gl.constexpr(3)
PEAK_SLACK = gl.constexpr(6.0)  # a moving peak may lag by this many powers of two, so most blocks rescale nothing
SCORES = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16-byte accesses along a token

load_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6
locate_item = gluon.jit(block_table.locate_item.fn)
read_item = gluon.jit(block_table.read_item.fn)


@gluon.jit
def stream_blocks(
    packed_k: gl.tensor, packed_v: gl.tensor, ring: gl.tuple, starts: gl.tensor, blocks: gl.tensor,
    head_row: gl.tensor, AGAIN: gl.constexpr,
) -> None:  # fmt: skip
    k_ring, v_ring, k_full, v_full, k_free, v_free = ring
    BYTES: gl.constexpr = BLOCK * k_ring.shape[2] * 2
    for i in range(blocks):
        row = head_row + gl.load(starts + i)
        turn = blocks + i if AGAIN else i
        stage = turn % STAGES
        phase = ((turn // STAGES) & 1) ^ 1
        mbarrier.wait(k_free.index(stage), phase)
        mbarrier.expect(k_full.index(stage), BYTES)
        load_async(packed_k, [row, 0], k_full.index(stage), k_ring.index(stage))
        mbarrier.wait(v_free.index(stage), phase)
        mbarrier.expect(v_full.index(stage), BYTES)
        load_async(packed_v, [row, 0], v_full.index(stage), v_ring.index(stage))


@gluon.jit
def wait_until_full(full: gl.tensor, turn: gl.tensor) -> None:
    mbarrier.wait(full.index(turn % STAGES), (turn // STAGES) & 1)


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
    state: gl.tuple, queries: gl.tensor, ring: gl.tuple, turn: gl.tensor, bias: gl.tensor, scale: gl.tensor,
    BIASED: gl.constexpr, FIXED_PEAK: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Score the ring's next block and take its softmax, while the tensor cores multiply the previous one's weights."""
    acc, pairs, peak, total = state
    k_ring, v_ring, k_full, v_full, k_free, v_free = ring
    now = turn % STAGES
    before = (turn - 1) % STAGES
    weights = as_operand(pairs, acc, v_ring.dtype)
    wait_until_full(k_full, turn)
    scoring = warpgroup_mma(queries, k_ring.index(now).permute((1, 0)), bias, use_acc=BIASED, is_async=True)
    summing = warpgroup_mma(weights, v_ring.index(before), acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scoring])
    mbarrier.arrive(k_free.index(now))
    if not FIXED_PEAK:
        block_peak = gl.max(scores, 1) * scale
        new_peak = gl.where(block_peak > peak + PEAK_SLACK, block_peak, peak)
        decay = gl.exp2(peak - new_peak)
        peak = new_peak
        total *= decay
    powers = gl.exp2(scores * scale - peak[:, None])
    # The assembler hoists the wait for the product above the softmax, unless a loop such as this wait parts them.
    total = computed_now(total + gl.sum(powers, 1))
    wait_until_full(v_full, turn)
    acc, weights = warpgroup_mma_wait(0, deps=[summing, weights])
    mbarrier.arrive(v_free.index(before))
    if not FIXED_PEAK:
        acc = decay_rows(acc, decay)
    return acc, paired(powers, v_ring.dtype), peak, total


@gluon.jit
def attend_half(
    tensors: gl.tuple, staging: gl.tensor, sizes: gl.tensor, ring: gl.tuple, lists: gl.tuple, scale: gl.tensor,
    GROUP: gl.constexpr, FIXED_PEAK: gl.constexpr, AGAIN: gl.constexpr,
) -> None:  # fmt: skip
    """With a fixed peak, it leaves in `sizes` how large each row's sums grew. `AGAIN` is a second walk of the list."""
    q, q_token, out, out_token, positions, packed_bias = tensors
    k_ring, v_ring, k_full, v_full, k_free, v_free = ring
    _starts, _bits, _whole, unbiased, blocks = lists
    DIM: gl.constexpr = k_ring.shape[2]
    ACC: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, DIM, 16])
    positions += GROUP * HALF + gl.arange(0, HALF, gl.SliceLayout(1, ROWS))
    cols = gl.arange(0, DIM, gl.SliceLayout(0, ROWS))[None, :]
    buffer = staging.index(GROUP)
    first = blocks if AGAIN else gl.to_tensor(0)

    token = gl.load(positions).to(gl.int64)[:, None]
    buffer.store(gl.load(q + token * q_token * 8 + cols, token >= 0, 0.0))
    fence_async_shared()

    bias = block_bias(lists, packed_bias, 0, scale)
    wait_until_full(k_full, first)
    scores = warpgroup_mma(buffer, k_ring.index(first % STAGES).permute((1, 0)), bias)
    mbarrier.arrive(k_free.index(first % STAGES))
    peak = gl.maximum(gl.max(scores, 1) * scale, LOWEST_PEAK)
    if FIXED_PEAK:
        peak += HEADROOM
    powers = gl.exp2(scores * scale - peak[:, None])
    state = (gl.zeros([HALF, DIM], gl.float32, ACC), paired(powers, v_ring.dtype), peak, gl.sum(powers, 1))
    wait_until_full(v_full, first)

    if not AGAIN:
        unused = gl.zeros([HALF, BLOCK], gl.float32, SCORES)
        for i in range(1, unbiased):
            state = absorb_block(state, buffer, ring, i, unused, scale, False, FIXED_PEAK)
    for i in range(1 if AGAIN else gl.maximum(unbiased, 1), blocks):
        bias = block_bias(lists, packed_bias, i, scale)
        state = absorb_block(state, buffer, ring, first + i, bias, scale, True, FIXED_PEAK)

    acc, pairs, peak, total = state
    token = gl.load(positions, volatile=True).to(gl.int64)[:, None]  # read again, to hold no registers in the loops
    last = (first + blocks - 1) % STAGES
    acc = warpgroup_mma(as_operand(pairs, acc, v_ring.dtype), v_ring.index(last), acc)
    if FIXED_PEAK:
        mbarrier.arrive(v_free.index(last))
        sizes.slice(GROUP * HALF, HALF).store(gl.sum(gl.abs(acc), 1) + gl.convert_layout(total, gl.SliceLayout(1, ACC)))
    buffer.store(scale_rows(acc, 1.0 / gl.where(total == 0, 1.0, total)).to(v_ring.dtype))
    gl.store(out + token * out_token * 8 + cols, buffer.load(ROWS), token >= 0)


@gluon.jit
def walk_list(
    tensors: gl.tuple, staging: gl.tensor, sizes: gl.tensor, ring: gl.tuple, lists: gl.tuple, scale: gl.tensor,
    packed_k: gl.tensor, packed_v: gl.tensor, head_row: gl.tensor, FIXED_PEAK: gl.constexpr, AGAIN: gl.constexpr,
) -> None:  # fmt: skip
    gl.warp_specialize(
        [
            (attend_half, (tensors, staging, sizes, ring, lists, scale, gl.constexpr(0), FIXED_PEAK, AGAIN)),
            (attend_half, (tensors, staging, sizes, ring, lists, scale, gl.constexpr(1), FIXED_PEAK, AGAIN)),
            (stream_blocks, (packed_k, packed_v, ring, lists[0], lists[4], head_row, AGAIN)),
        ],
        [4, 1],
        [232, 40],  # registers for each thread
    )


@gluon.jit
def make_barriers(ARRIVALS: gl.constexpr) -> gl.tensor:
    """Make none that goes unused: the compiler would lend its memory to the warps' arguments, and the two race."""
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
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
    DIM: gl.constexpr, FIXED_PEAK: gl.constexpr,
) -> None:  # fmt: skip
    """One item of one head. Strides count units of 8 elements."""
    slot, index = locate_item(gl.program_id(0), slots, long_items, other_items)
    head = gl.load(heads + slot * HEAD_ROW).to(gl.int64)
    table = tables + gl.load(heads + slot * HEAD_ROW + 1)
    if index < gl.load(heads + slot * HEAD_ROW + 2):
        item = table + index * (ITEM_HEADER + BLOCK)
        lists = read_item(table, item, limits)
        head_q, head_out = q + head * q_head * 8, out + head * out_head * 8
        tensors = (head_q, q_token, head_out, out_token, item + ITEM_HEADER, packed_bias)
        staging = gl.allocate_shared_memory(packed_k.dtype, [2, HALF, DIM], packed_k.layout)
        sizes = gl.allocate_shared_memory(gl.float32, [BLOCK], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        ring = (
            gl.allocate_shared_memory(packed_k.dtype, [STAGES, BLOCK, DIM], packed_k.layout),
            gl.allocate_shared_memory(packed_v.dtype, [STAGES, BLOCK, DIM], packed_v.layout),
            make_barriers(1), make_barriers(1), make_barriers(2), make_barriers(2),
        )  # fmt: skip
        walk_list(tensors, staging, sizes, ring, lists, scale, packed_k, packed_v, slot * rows, FIXED_PEAK, False)
        if FIXED_PEAK:
            in_range = sizes.load(gl.BlockedLayout([4], [32], [4], [0])) < LARGEST_SUM
            if gl.min(in_range.to(gl.int32), 0) == 0:
                walk_list(tensors, staging, sizes, ring, lists, scale, packed_k, packed_v, slot * rows, False, True)
            sizes._keep_alive()  # or the second walk's arguments take its memory while slower warps still read it
