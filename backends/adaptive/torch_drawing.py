"""One head's keys for each group, drawn in plain PyTorch. Tensors are (tokens, dim).

This is priority sampling (Duffield, Lund and Thorup): a key's priority is its worth over its random number, the highest
are drawn, and the next one is the level from which the chance is 1. Every list is equally long, as SDPA needs.
Evenly spaced numbers are not independent, so a chance can be off by a few parts in the length of the list.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.adaptive_constants import GROUP, LENGTH_RANGE, VARIANCE_WEIGHT
from .adaptive_call import AdaptiveCall
from .torch_grouping import centred_sample, within_covariance
from .torch_sampling import evenly_random


@dataclass(frozen=True)
class Draw:
    """For some groups. The mean query's attention is known over all keys, and so is what the sample misses of it."""

    keys: Tensor  # (groups, list length)
    bias: Tensor  # the mask's, less the logarithm of the chance; minus infinity for a key that was not drawn
    missed_value: Tensor  # (groups, dim)
    missed_weight: Tensor  # (groups, 1)


class HeadDrawer:
    """`order` is the ordinary queries' ranks, group by group. Hidden rows of `k` and `v` hold zeros."""

    def __init__(
        self, adaptive: AdaptiveCall, qkv: tuple[Tensor, ...], ranked: tuple[Tensor, Tensor], order: Tensor,
        bias: Tensor | None,
    ) -> None:  # fmt: skip
        (q, k, v), (queries, keys), scale = qkv, ranked, adaptive.dense.scale
        ordinary, members = keys[: adaptive.ordinary_keys], queries[order]
        self.adaptive, self.bias, self.v = adaptive, bias, v.float()
        self.members = torch.cat([members, members[-1:].expand(-len(members) % GROUP)]).view(-1, GROUP).long()
        self.centres = q[self.members].mean(1, dtype=torch.float32) * scale
        self.k = k - centred_sample(k, ordinary, bias)[1]

        covariance = within_covariance(q[None], members[None])[0] * (VARIANCE_WEIGHT * scale**2)
        self.prior = (self.k @ covariance * self.k).sum(1) + (0 if bias is None else bias)
        v_sample, v_mean = centred_sample(v, ordinary, bias)
        lengths = (self.v - v_mean).norm(dim=1) / v_sample.square().sum(1).mean().sqrt().clamp(min=1e-30)
        self.log_lengths = lengths.clamp(1 / LENGTH_RANGE, LENGTH_RANGE).log()

        # Neighbours in this order are alike, so even spacing draws each kind of key in its due share.
        places = torch.arange(adaptive.keys, device=q.device)
        luck = torch.empty_like(self.prior).index_copy_(
            0, (torch.cat([members, keys[len(members) :]]) if adaptive.is_square else keys).long(),
            evenly_random(places, adaptive.seed),
        )  # fmt: skip
        self.lift = (self.log_lengths - luck.log()).index_fill_(0, keys[len(ordinary) :].long(), math.inf)

    def draw(self, groups: slice) -> Draw:
        adaptive, members = self.adaptive, self.members[groups]
        logits = torch.addmm(self.prior, self.centres[groups], self.k.T)
        priority = logits + self.lift
        for shift in adaptive.own_shifts:
            priority.scatter_(1, (members + shift).clamp_(max=adaptive.keys - 1), math.inf)
        if self.bias is not None:
            priority.masked_fill_(self.bias == -math.inf, -math.inf)
        listed = adaptive.drawn_keys + GROUP * len(adaptive.own_shifts) + adaptive.exact_keys
        top, keys = priority.topk(listed + 1, sorted=False)
        del priority
        level, last = top.min(1, keepdim=True)
        surprise = (level - logits.gather(1, keys) - self.log_lengths[keys]).clamp_(min=0)
        surprise = surprise.masked_fill_(top.isinf(), 0).scatter_(1, last, -math.inf)

        missed = logits.softmax(1)
        missed.scatter_(1, keys, missed.gather(1, keys) * -surprise.expm1())
        if self.bias is not None:
            surprise += self.bias[keys]
            missed.masked_fill_(self.bias == -math.inf, 0)  # NaN where every key is hidden
        return Draw(keys, surprise, missed @ self.v, missed.sum(1, keepdim=True))
