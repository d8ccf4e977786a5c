"""The format in which the draw tells the attention kernels who reads what, and the kernels' reader for it.

An item is 128 queries and a list of keys. A list is whole blocks of 128 int32 entries. An entry holds a key's position
in its low 21 bits, and above them its surprise, `-log2(chance)`, in steps of 1/64. A negative entry is no key.

Each head has long items, which read every key, and then an item for each group. The first long item is the check: its
results go to a buffer of their own. The others hold the exact queries.
"""

import triton
import triton.language as tl

from . import adaptive_constants

KEY_BITS = tl.constexpr(adaptive_constants.KEY_BITS)
KEY_MASK = tl.constexpr(adaptive_constants.MAX_TOKENS - 1)
NO_KEY = tl.constexpr(-(2**31))  # its low bits name a row that exists
SURPRISE_STEP = tl.constexpr(adaptive_constants.SURPRISE_STEP)
LIST_BLOCK = tl.constexpr(adaptive_constants.GROUP)


@triton.jit
def read_list_item(
    index: tl.tensor, slot: tl.tensor, head: tl.tensor, long_items: tl.tensor, groups: tl.tensor, long_list: tl.tuple,
    group_lists: tl.tuple,
) -> tl.tuple:  # fmt: skip
    """Where the item's queries are read and their results written, its entries, and their number of blocks."""
    long_rows, every_key, every_block = long_list
    members, lists, list_blocks, list_room = group_lists
    if index < long_items:
        # The check's queries come first in this table, and then the rows of its buffer.
        sources, targets = long_rows + (index + (index > 0)) * LIST_BLOCK, long_rows + (index + 1) * LIST_BLOCK
        entries, blocks = every_key, every_block
    else:
        row = slot * groups + index - long_items
        sources = members + (head * groups + index - long_items) * LIST_BLOCK
        targets = sources
        entries, blocks = lists + row * list_room.cast(tl.int64) * LIST_BLOCK, tl.load(list_blocks + row)
    return sources, targets, entries, blocks
