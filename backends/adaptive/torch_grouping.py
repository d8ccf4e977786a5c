"""Groups of queries that score the keys alike, in plain PyTorch. Tensors are (heads, tokens, dim).

Queries are projected on the few directions in which their scores differ most, and halved again and again. A head whose
queries are more alike by their place in the grid is grouped by that instead.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..kernels.adaptive_constants import (
    BASIS_ROUNDS,
    GROUP,
    MEANS_ROUNDS,
    POWER_ROUNDS,
    SAMPLES,
    SKETCH,
    SPLIT_SAMPLES,
)
from .torch_sampling import evenly_random, spread_sample

_TINY = 1e-30


def centred_sample(x: Tensor, tokens: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A sample of `tokens` less its mean, in float32, and that mean. Hidden tokens become zeros."""
    rows = tokens[spread_sample(SAMPLES, len(tokens), x.device)]
    hidden = (rows < 0 if bias is None else bias[rows] == -torch.inf)[:, None]
    sample = x.index_select(-2, rows).float().masked_fill(hidden, 0)
    mean = sample.sum(-2, keepdim=True) / (~hidden).sum().clamp(min=1)
    return (sample - mean).masked_fill(hidden, 0), mean


def within_covariance(q: Tensor, members: Tensor) -> Tensor:
    """Of queries about their group's mean, from pairs. `members` are their positions, group by group."""
    count = members.shape[1]
    first = spread_sample(SAMPLES, count, q.device)
    second = (first ^ (1 + first * 37 % (GROUP - 1))).clamp(max=count - 1)
    heads = torch.arange(len(q), device=q.device)[:, None]
    differences = q[heads, members[:, first]].float() - q[heads, members[:, second]].float()
    return differences.mT @ differences / (2 * SAMPLES)


def _covariance(centred: Tensor) -> Tensor:
    """Up to a factor, which keeps repeated products in range."""
    centred = centred / centred.abs().amax((1, 2), keepdim=True).clamp(min=_TINY)
    return centred.mT @ centred / SAMPLES


def _orthonormal(basis: Tensor, image: Tensor) -> Tensor:
    """Gram-Schmidt in the metric that turns `basis` into `image`. Returns the new image. Not every device has QR."""
    both = torch.stack([basis, image])
    least = (basis * image).sum(1, keepdim=True) * 1e-8 + _TINY
    done = []
    for column in range(basis.shape[2]):
        pair = both[..., column, None]
        length = pair.prod(0).sum(1, keepdim=True)
        pair = pair * torch.where(length > least[..., column, None], length.rsqrt(), 0)
        both = both - pair * (pair[1] * both[0]).sum(1, keepdim=True)
        done.append(pair[1])
    return torch.cat(done, 2)


def _score_basis(q_covariance: Tensor, k_covariance: Tensor) -> Tensor:
    """(heads, dim, SKETCH). The distance between two projected queries is that between their scores."""
    dim = q_covariance.shape[1]
    start = evenly_random(torch.arange(dim * SKETCH, device=q_covariance.device) ** 2, 0).view(dim, SKETCH) - 0.5
    image = k_covariance @ start
    for _ in range(BASIS_ROUNDS):
        basis = normalize(q_covariance @ image, dim=1, eps=_TINY)
        basis = _orthonormal(basis, basis)
        image = k_covariance @ basis
    return _orthonormal(basis, image)


def _cut_directions(sample: Tensor) -> Tensor:
    """For each sample of (..., points, SKETCH): from the mean of one half to that of the other."""
    sample = sample - sample.mean(-2, keepdim=True)
    farthest = sample.square().sum(-1, keepdim=True).argmax(-2, keepdim=True)
    direction = sample.take_along_dim(farthest, -2)
    for turn in range(POWER_ROUNDS + MEANS_ROUNDS):
        weights = normalize(direction, dim=-1, eps=_TINY) @ sample.mT
        if turn >= POWER_ROUNDS:
            weights = (weights > weights.sort(-1).values[..., SPLIT_SAMPLES // 2 - 1, None]).to(sample.dtype)
        direction = weights @ sample
    return direction[..., 0, :]


def _halved(points: Tensor) -> Tensor:
    """An order of the points in which each run of `GROUP` is compact."""
    (heads, count, _), device = points.shape, points.device
    groups, head = -(-count // GROUP), torch.arange(heads, device=device)[:, None]
    order, group = torch.arange(count, device=device).expand(heads, -1), torch.arange(count, device=device) // GROUP
    for level in range((groups - 1).bit_length()):
        bounds = ((torch.arange((1 << level) + 1, device=device) * groups >> level) * GROUP).clamp(max=count)
        node = (((group + 1) << level) - 1) // groups
        points_in_order = points[head, order]
        sample = bounds[:-1, None] + spread_sample(SPLIT_SAMPLES, bounds.diff()[:, None], device)
        along = (points_in_order * _cut_directions(points_in_order[:, sample])[:, node]).sum(2).argsort(stable=True)
        order = order.gather(1, along.gather(1, node.int()[along].argsort(stable=True)))
    return order


def group_heads(q: Tensor, k: Tensor, queries: Tensor, keys: Tensor, bias: Tensor | None, by_place: Tensor) -> Tensor:
    """(heads, ordinary queries): each one's group. `queries` and `keys` are the positions of the ordinary ones."""
    q_sample, q_mean = centred_sample(q, queries)
    k_covariance = _covariance(centred_sample(k, keys, bias)[0]).repeat_interleave(len(q) // len(k), 0)
    basis = _score_basis(_covariance(q_sample), k_covariance)
    points = torch.stack([(x.index_select(0, queries) - mean) @ y for x, mean, y in zip(q, q_mean, basis, strict=True)])
    orders = _halved(points), by_place.expand(len(q), -1)
    similar, near = ((within_covariance(q, queries[order]) * k_covariance).sum((1, 2)) for order in orders)
    order = torch.where((near < similar)[:, None], orders[1], orders[0])
    numbers = (torch.arange(len(queries), device=q.device) // GROUP).int().expand_as(order)
    return torch.empty_like(order, dtype=torch.int32).scatter_(1, order, numbers).short()
