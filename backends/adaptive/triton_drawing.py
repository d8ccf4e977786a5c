"""Launches the kernels that draw a clip's keys, a few heads at a time, since their lists are large."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..kernels.adaptive_constants import GROUP, LEVEL_SAMPLES, SEGMENTS
from ..kernels.launch import run_first_that_fits
from ..kernels.launch_settings import Launch, architecture_of
from .adaptive_call import AdaptiveCall
from .clip_tables import Clip
from .triton_grouping import measure_spread

LISTS_SHARE_OF_Q = 0.33  # with the other tables, this keeps the extra memory under half a copy of q
SMALL_LISTS_BYTES = 32 << 20  # less would save nothing that matters, and its launches would not fill the GPU
DEVIATIONS = 4.0  # of room to spare, so that few segments are drawn twice


def segment_capacity(adaptive: AdaptiveCall) -> int:
    """A segment's count varies with the sample behind its level, and with its own draw."""
    expected = adaptive.drawn_keys / SEGMENTS
    sampled = LEVEL_SAMPLES * adaptive.drawn_keys / adaptive.ordinary_keys
    drawn = expected * (1 + DEVIATIONS * math.sqrt(1 / sampled + 1 / expected))
    return min(math.ceil(drawn + adaptive.exact_keys / SEGMENTS) + 2, -(-adaptive.keys // SEGMENTS))


def weigh_keys(clip: Clip, order: Tensor) -> None:
    """Adds all that the draw needs: the groups' members and mean queries, the keys' traits, and the levels."""
    from ..kernels.key_worth import TRAITS, describe_groups, describe_keys, find_levels, sample_worths

    heads, groups, adaptive = clip.heads, clip.groups, clip.adaptive
    clip.add(
        members=clip.new(heads, groups, GROUP, dtype=torch.int32), places=torch.empty_like(order),
        centres=clip.new(heads, groups, clip.width, dtype=adaptive.dense.q.dtype),
        traits=clip.new(heads, TRAITS.value, clip.slots), levels=clip.new(heads, groups),
    )  # fmt: skip
    clip.launch(describe_groups, (groups, heads), order=order)
    step = clip.step // 2
    clip.launch(describe_keys, (heads * clip.slots // step,), covariances=measure_spread(clip, order)[0], STEP=step)
    worths = clip.new(heads, groups, LEVEL_SAMPLES, dtype=torch.float16)
    clip.launch(sample_worths, (LEVEL_SAMPLES // step, -(-groups // 64), heads), worths=worths, STEP=step)
    wanted = LEVEL_SAMPLES * adaptive.drawn_keys / adaptive.ordinary_keys
    clip.launch(find_levels, (groups, heads), warps=1, worths=worths, wanted=wanted)


def draw_with(clip: Clip, slots: int, launch: Launch) -> None:
    from ..kernels.draw_keys import draw_segments

    clip.launch(
        draw_segments, (-(-clip.groups // launch.block_m), SEGMENTS, slots), launch.warps, launch.stages,
        BLOCK_M=launch.block_m, BLOCK_N=launch.block_n, PTX=clip.device.type == "cuda" and not torch.version.hip,
    )  # fmt: skip


def draw_lists(clip: Clip) -> Iterator[range]:
    """Yields each set of heads when its lists are in `clip`. All sets take turns in one buffer."""
    from ..kernels.draw_keys import OVERRUN, SUMS, join_segments

    heads, groups, width, q = clip.heads, clip.groups, clip.width, clip.adaptive.dense.q
    room = segment_capacity(clip.adaptive) + OVERRUN.value
    list_room = len(clip.adaptive.own_shifts) + -(-SEGMENTS * room // GROUP)
    head_bytes = 4 * groups * (list_room * GROUP + SEGMENTS * width)
    most = max(1, int(max(q.nbytes * LISTS_SHARE_OF_Q, SMALL_LISTS_BYTES) // head_bytes))
    at_once = math.ceil(heads / math.ceil(heads / most))
    clip.add(
        segment_room=room, list_room=list_room, lists=clip.new(at_once, groups, list_room * GROUP, dtype=torch.int32),
        list_blocks=clip.new(at_once, groups, dtype=torch.int32), pairs=clip.new(heads, groups),
        segment_sums=clip.new(at_once, groups, SEGMENTS, SUMS.value),
        segment_values=clip.new(at_once, groups, SEGMENTS, width),
        missed_values=clip.new(heads, groups, width), missed_weights=clip.new(heads, groups),
    )  # fmt: skip
    launches = architecture_of(clip.device).draw_launches_for(q.shape[3])
    for first in range(0, heads, at_once):
        slots = min(at_once, heads - first)
        clip.add(first_head=first, slots=slots)
        run_first_that_fits(("draw", clip.device, width), launches, partial(draw_with, clip, slots))
        clip.launch(join_segments, (groups, slots), STEP=1024)
        yield range(first, first + slots)
