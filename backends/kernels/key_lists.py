"""The format in which the draw tells the attention kernels who reads what, and the kernels' reader for it.

An item is 128 queries and a list of keys. A list is whole blocks of 128 int32 entries. An entry holds a key's position
in its low 21 bits, and above them its surprise, `-log2(chance)`, in eighths. A negative entry is no key.

Each group is an item. Each head also has long items, which read every key. The first is the check, whose results go to
a buffer of their own. The others hold the exact queries.
"""

import triton
import triton.language as tl

from . import adaptive_constants
from .softmax import LOG2_E

KEY_BITS = tl.constexpr(adaptive_constants.KEY_BITS)
KEY_MASK = tl.constexpr(adaptive_constants.MAX_TOKENS - 1)
NO_KEY = tl.constexpr(-(2**31))  # its low bits name a row that exists
SURPRISE_STEP = tl.constexpr(1 / 8)
NEVER = tl.constexpr(127)  # the surprise of a key that is never drawn: a chance of 1 in 60,000, or less
LIST_BLOCK = tl.constexpr(adaptive_constants.GROUP)


@triton.jit
def entry_bias(entry: tl.tensor, key_bias: tl.tensor) -> tl.tensor:
    """In powers of two. `key_bias` is None for a call without a mask."""
    bias = tl.where(entry < 0, float("-inf"), (entry >> KEY_BITS).to(tl.float32) * SURPRISE_STEP)
    if key_bias is not None:
        bias += tl.load(key_bias + (entry & KEY_MASK)) * LOG2_E
    return bias


@triton.jit
def read_group_item(row: tl.tensor, entries: tl.tensor, blocks: tl.tensor, group_items: tl.tuple) -> tl.tuple:
    """Its head, its queries' rows, its entries and their blocks. Those given, of every key, serve if it ran over."""
    first_head, groups, members, lists, list_blocks, list_room = group_items
    listed = tl.load(list_blocks + row)
    if listed > 0:
        entries, blocks = lists + row * list_room.cast(tl.int64) * LIST_BLOCK, listed
    return first_head + row // groups, members + (first_head * groups + row) * LIST_BLOCK, entries, blocks


@triton.jit
def read_list_item(program: tl.tensor, long_items: tl.tuple, group_items: tl.tuple) -> tl.tuple:
    """An item's head, whether it is the check, its queries' and results' rows, its entries, and their blocks.

    Long items start first, so that none is left to run alone at the end. Groups go head by head, which keeps one
    head's keys in the L2 cache.
    """
    long_programs, per_head, long_rows, entries, blocks = long_items
    if program < long_programs:
        head, index = program // per_head, program % per_head
        # The check's queries come first in this table, and then the rows of its buffer.
        sources, targets = long_rows + (index + (index > 0)) * LIST_BLOCK, long_rows + (index + 1) * LIST_BLOCK
    else:
        head, sources, entries, blocks = read_group_item(program - long_programs, entries, blocks, group_items)
        index, targets = per_head, sources
    return head, index == 0, sources, targets, entries, blocks
