"""Adaptive attention in plain PyTorch, for any device: gather each group's keys, and attend to them densely."""

import math

import torch
from torch import Tensor

from ..chunks import head_chunks
from ..contract import Call
from ..kernels.adaptive_constants import CHECK_ROWS, GROUP, SHRINK_TOLERANCE, SKETCH
from ..masks import key_bias
from ..sparse.torch_kernels import attend_boxes
from .adaptive_call import AdaptiveCall, Outcome
from .grid_order import order_by_place
from .groups import Groups, order_of
from .torch_drawing import HeadDrawer
from .torch_grouping import group_heads
from .torch_sampling import spread_sample

# For the heads that are grouped together, the groups that draw together, and their gathered keys and values.
# An accelerator needs this much to be kept busy. A CPU is fastest within its cache.
WORK_BYTES = 512 << 20
CPU_WORK_BYTES = 8 << 20


def _at_once(x: Tensor, count: int, bytes_each: int) -> int:
    """Equal parts of `count` things that each fit."""
    most = max(1, (CPU_WORK_BYTES if x.is_cpu else WORK_BYTES) // bytes_each)
    return math.ceil(count / math.ceil(count / most))


def group_in_torch(adaptive: AdaptiveCall) -> Groups:
    call, (queries, keys) = adaptive.dense, adaptive.ranked_tokens()
    queries, keys, bias = queries[: adaptive.ordinary_queries], keys[: adaptive.ordinary_keys], key_bias(call)
    by_place = order_by_place(adaptive, queries)
    numbers = queries.new_empty(*call.q.shape[:2], len(queries), dtype=torch.int16)
    # A CPU gains nothing from batches, and single heads round alike however they arrive.
    at_once = 1 if call.q.is_cpu else _at_once(call.q, call.q.shape[1], len(queries) * SKETCH * 24)
    for heads, chunk in head_chunks(call, at_once):
        for clip, (q, k) in enumerate(zip(chunk.q, chunk.k, strict=True)):
            numbers[clip, heads] = group_heads(q, k, queries, keys, None if bias is None else bias[clip], by_place)
    return Groups(numbers)


def attend_lists(q: Tensor, kv: Tensor, keys: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Each group of `q` (groups, queries, dim) reads its row of `keys` from `kv` (tokens, 2, dim)."""
    bias = bias - bias.amax(1, keepdim=True).nan_to_num(neginf=0)  # 16 bits are finest near zero
    step, outputs = _at_once(q, len(q), keys.shape[1] * kv[0].nbytes), []
    for queries, rows, row_bias in zip(q.split(step), keys.split(step), bias.split(step), strict=True):
        k, v = kv.index_select(0, rows.flatten()).unflatten(0, rows.shape)[:, None].unbind(3)
        outputs.append(attend_boxes(queries[:, None], k, v, scale, row_bias)[:, 0])
        del k, v  # before the next gather, which would double the peak
    return torch.cat(outputs)


def _exact_rows(q: Tensor, drawer: HeadDrawer, scale: float) -> Tensor:
    """Plain products, since a fused kernel would leave most of a GPU idle on one head's few queries."""
    outputs = []
    for queries in q.split(_at_once(q, len(q), len(drawer.k) * 8)):
        scores = queries.float() * scale @ drawer.k.T
        if drawer.bias is None:
            outputs.append(scores.softmax(1) @ drawer.v)
        else:
            outputs.append(scores.add_(drawer.bias).softmax(1).masked_fill_(drawer.bias == -math.inf, 0) @ drawer.v)
    return torch.cat(outputs)


def _share(wanted: Tensor, offered: Tensor, slack: float = 0.0) -> Tensor:
    """How much of `offered` comes nearest to `wanted`, from 0 to 1."""
    return ((wanted * offered).sum() / offered.square().sum().clamp(min=1e-30) + slack).clamp(0, 1)


def _corrected(sampled: Tensor, missed: Tensor, places: Tensor, checks: Tensor) -> tuple[Tensor, Tensor]:
    """The output and its error. The exact rows say how far to trust what was missed, and then the whole."""
    mean, exact = checks[0], checks[1:]
    output = sampled.addcmul_(missed, _share(exact - sampled[places], missed[places]))
    output = output.lerp_(mean, 1 - _share(exact - mean, output[places] - mean, SHRINK_TOLERANCE))
    return output, (output[places] - exact).norm() / exact.norm().clamp(min=1e-30)


def _attend_head(
    adaptive: AdaptiveCall, head: Call, ranked: tuple[Tensor, Tensor], numbers: Tensor, bias: Tensor | None, out: Tensor
) -> tuple[Tensor, Tensor]:
    """Fills `out`. Returns the pairs that its ordinary queries computed, and their error."""
    q, kv = head.q[0, 0], torch.stack([head.k[0, 0], head.v[0, 0]], 1)
    if bias is not None:
        kv.masked_fill_((bias == -math.inf)[:, None, None], 0)  # a weight of zero does not cancel a NaN
    order = order_of(numbers)
    drawer = HeadDrawer(adaptive, (q, *kv.unbind(1)), ranked, order, bias)
    groups, count = len(drawer.members), len(order)
    sampled, missed = q.new_empty(2, groups, GROUP, q.shape[1], dtype=torch.float32)
    listed = q.new_empty(groups, dtype=torch.float32)
    step = _at_once(q, groups, adaptive.keys * 8)
    for part in (slice(first, first + step) for first in range(0, groups, step)):
        draw = drawer.draw(part)
        sampled[part] = attend_lists(q[drawer.members[part]], kv, draw.keys, draw.bias, head.scale)
        torch.addcmul(
            draw.missed_value[:, None], sampled[part], draw.missed_weight[:, None], value=-1, out=missed[part]
        )
        listed[part] = (draw.bias > -math.inf).sum(1)

    members, places = drawer.members.flatten()[:count], spread_sample(CHECK_ROWS - 1, count, q.device, adaptive.seed)
    exact = ranked[0][count:].long()
    rows = _exact_rows(torch.cat([torch.zeros_like(q[:1]), q[members[places]], q[exact]]), drawer, head.scale)
    output, error = _corrected(sampled.flatten(0, 1), missed.flatten(0, 1), places, rows[:CHECK_ROWS])
    out.index_copy_(0, members, output[:count].to(out.dtype)).index_copy_(0, exact, rows[CHECK_ROWS:].to(out.dtype))
    return listed.sum() * GROUP - listed[-1] * (-count % GROUP), error


def attend_in_torch(adaptive: AdaptiveCall) -> Outcome:
    call, groups = adaptive.dense, adaptive.groups or group_in_torch(adaptive)
    ranked, biases, out = adaptive.ranked_tokens(), key_bias(call), call.new_output()
    pairs, errors = out.new_empty(2, *out.shape[:2], dtype=torch.float32)
    for clip in range(len(out)):
        numbers, bias = groups.of_clip(clip, out.device), None if biases is None else biases[clip]
        alone = Call(call.q[clip, None], call.k[clip, None], call.v[clip, None], call.scale)
        for head, (_, chunk) in enumerate(head_chunks(alone, 1)):
            pairs[clip, head], errors[clip, head] = _attend_head(
                adaptive, chunk, ranked, numbers[head], bias, out[clip, head]
            )
    return Outcome(out, groups, adaptive.density_of(pairs.mean(1)), errors)
