"""Launches the kernels that draw a clip's keys, a few heads at a time, since their lists are large."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..kernels.adaptive_constants import GROUP, LEVEL_SAMPLES
from ..kernels.launch import run_first_that_fits
from ..kernels.launch_settings import Launch, architecture_of
from .adaptive_call import AdaptiveCall
from .clip_tables import Clip
from .triton_grouping import measure_spread

LISTS_SHARE_OF_Q = 0.39  # for marks and lists. With the other tables, the extra memory stays under half a copy of q
SMALL_LISTS_BYTES = 32 << 20  # less would save nothing that matters, and its launches would not fill the GPU
FEWEST_HEADS = 24  # a call with fewer, such as one rank's share, gets as much as one with these
PART_BLOCKS = 23  # of keys, for one program of the draw
DEVIATIONS = 4.0  # of room to spare, so that hardly any list runs over


def _drawn_samples(adaptive: AdaptiveCall) -> float:
    return LEVEL_SAMPLES * adaptive.drawn_keys / adaptive.ordinary_keys


def list_room(adaptive: AdaptiveCall) -> int:
    """In blocks. A list's length varies with the sample behind its level, and with the draw itself."""
    drawn = adaptive.drawn_keys * (1 + DEVIATIONS * math.sqrt(1 / _drawn_samples(adaptive) + 1 / adaptive.drawn_keys))
    return len(adaptive.own_shifts) + math.ceil(min(drawn + adaptive.exact_keys, adaptive.keys) / GROUP)


def weigh_keys(clip: Clip, order: Tensor) -> None:
    """Adds all that the draw needs: the groups' members and mean queries, the keys' priors and lots, and the levels."""
    from ..kernels.key_worth import describe_groups, describe_keys, find_levels, measure_values, sample_worths

    heads, groups, keys, adaptive = clip.heads, clip.groups, clip.key_blocks * GROUP, clip.adaptive
    clip.add(
        members=clip.new(heads, groups, GROUP, dtype=torch.int32), places=torch.empty_like(order),
        centres=clip.new(heads, groups, clip.width, dtype=adaptive.dense.q.dtype),
        priors=clip.new(heads, keys), lots=clip.new(heads, keys, dtype=torch.int32), levels=clip.new(heads, groups),
    )  # fmt: skip
    clip.launch(describe_groups, (groups, heads), order=order)
    step = clip.step // 2
    lengths, (covariances, _) = clip.new(heads, keys), measure_spread(clip, order)
    clip.launch(measure_values, (heads * keys // step,), lengths=lengths, STEP=step)
    clip.launch(describe_keys, (heads * keys // clip.step,), lengths=lengths, covariances=covariances)
    worths = clip.new(heads, groups, LEVEL_SAMPLES, dtype=torch.float16)
    clip.launch(sample_worths, (LEVEL_SAMPLES // step, -(-groups // 64), heads), worths=worths, STEP=step)
    clip.launch(find_levels, (groups, heads), warps=1, worths=worths, wanted=_drawn_samples(adaptive))


def mark_with(clip: Clip, slots: int, launch: Launch) -> None:
    from ..kernels.draw_keys import mark_keys

    clip.launch(
        mark_keys, (-(-clip.groups // launch.block_m), clip.arguments["parts"], slots), launch.warps, launch.stages,
        BLOCK_M=launch.block_m, BLOCK_N=launch.block_n, MASKED=clip.adaptive.dense.mask is not None,
    )  # fmt: skip


def portable_marks(clip: Clip, slots: int) -> None:
    call = clip.adaptive.dense
    launches = architecture_of(clip.device).draw_launches_for(call.q.shape[3])
    variant = "draw", clip.device, clip.width, call.mask is None, clip.arguments["EIGHT_BIT"]
    run_first_that_fits(variant, launches, partial(mark_with, clip, slots))


def hopper_marks(clip: Clip, slots: int) -> None:
    from ..kernels.hopper_marks import mark_keys

    clip.launch(mark_keys, (-(-clip.groups // GROUP), clip.arguments["parts"], slots), registers=168)


def draw_lists(clip: Clip, mark: Callable[[Clip, int], None]) -> Iterator[range]:
    """Yields each set of heads when its lists are in `clip`. All sets take turns in one buffer."""
    from ..kernels.draw_keys import list_keys

    heads, groups, width, call = clip.heads, clip.groups, clip.width, clip.adaptive.dense
    room, parts = list_room(clip.adaptive), -(-clip.key_blocks // PART_BLOCKS)
    packed_rows = clip.key_blocks * GROUP * clip.arguments["EIGHT_BIT"]
    head_bytes = groups * ((clip.key_blocks + 4 * room) * GROUP + 2 * parts * width) + packed_rows * (3 * width + 4)
    q_bytes = call.q.nbytes * max(1, FEWEST_HEADS / heads)
    most = max(1, int(max(q_bytes * LISTS_SHARE_OF_Q, SMALL_LISTS_BYTES) // head_bytes))
    at_once = math.ceil(heads / math.ceil(heads / most))
    clip.add(
        parts=parts, part_blocks=-(-clip.key_blocks // parts), list_room=room,
        marks=clip.new(at_once, groups, clip.key_blocks * GROUP, dtype=torch.uint8),
        part_values=clip.new(at_once, groups, parts, width, dtype=torch.bfloat16),
        part_weights=clip.new(at_once, groups, parts, 2),
        lists=clip.new(at_once, groups, room * GROUP, dtype=torch.int32),
        list_blocks=clip.new(at_once, groups, dtype=torch.int32), pairs=clip.new(heads, groups),
        missed_values=clip.new(heads, groups, width), missed_weights=clip.new(heads, groups),
        packed_k=clip.new(at_once, packed_rows, width, dtype=torch.int8), key_steps=clip.new(at_once, packed_rows),
        packed_v=clip.new(at_once, packed_rows, width, dtype=torch.float16),
    )  # fmt: skip
    for first in range(0, heads, at_once):
        slots = min(at_once, heads - first)
        clip.add(first_head=first)
        mark(clip, slots)
        clip.launch(list_keys, (groups, slots), warps=1, LANES=32)
        yield range(first, first + slots)
