"""Attention in float64, written from its definition. It shares no code with the pack.

Tensors are (batch, heads, tokens, dim).
"""

import itertools
import math

import torch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def relative_error(got, want):
    """NaN if `got` holds one, so that no `<` comparison passes."""
    want = want.double()
    return ((got.to(want.device).double() - want).norm() / want.norm().clamp_min(1e-30)).item()


def additive(mask):
    if mask.dtype == torch.bool:
        return torch.zeros(mask.shape, dtype=torch.float64, device=mask.device).masked_fill(~mask, -math.inf)
    return mask.double()


def attention(q, k, v, mask=None, scale=None, causal=False, alibi_slopes=None):
    q, k, v = q.double(), k.double(), v.double()
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    i = torch.arange(q.shape[2], device=q.device)[:, None]
    j = torch.arange(k.shape[2], device=q.device)[None, :]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[..., None, None] * (i + k.shape[2] - q.shape[2] - j).abs()
    if mask is not None:
        scores = scores + additive(mask)
    if causal:
        scores = scores.masked_fill(j > i, -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ v


def tile_coordinates(grid, tile, device="cpu"):
    """(video tokens, 3): the tile of each token, in raster order."""
    axes = [torch.arange(size, device=device) // step for size, step in zip(grid, tile, strict=True)]
    return torch.cartesian_prod(*axes)


def window_mask(grid, tile, window, before=0, after=0, rows=None, device="cpu"):
    """(queries, keys), True where the key is visible. `rows` picks queries; the default is all of them."""
    tiles = torch.nn.functional.pad(tile_coordinates(grid, tile, device), (0, 0, before, after), value=-1)
    queries = tiles if rows is None else tiles[rows]
    visible = torch.ones(len(queries), len(tiles), dtype=torch.bool, device=device)
    for axis in range(3):
        n = math.ceil(grid[axis] / tile[axis])
        e = min(2 * (window[axis] // 2) + 1, n)
        s = (queries[:, axis, None] - e // 2).clamp(0, n - e)
        visible &= (s <= tiles[:, axis]) & (tiles[:, axis] < s + e)
    return visible | (queries[:, 0, None] < 0) | (tiles[:, 0] < 0)


def summary_groups(grid, tile, before=0):
    """The token numbers of each group: even parts of about 64 of a tile, found by halving across the longest side."""
    points = list(itertools.product(*map(range, grid)))

    def halve(tokens, sizes):
        if len(sizes) == 1:
            return [[before + token for token in tokens]]
        sides = [max(along) - min(along) for along in zip(*(points[token] for token in tokens), strict=True)]
        tokens = sorted(tokens, key=lambda token: points[token][sides.index(max(sides))])
        left, right = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
        return halve(tokens[: sum(left)], left) + halve(tokens[sum(left) :], right)

    members = {}
    for token, coordinates in enumerate(tile_coordinates(grid, tile).tolist()):
        members.setdefault(tuple(coordinates), []).append(token)
    groups = []
    for tokens in members.values():
        parts = max(1, (len(tokens) + 32) // 64)
        groups += halve(tokens, [(i + 1) * len(tokens) // parts - i * len(tokens) // parts for i in range(parts)])
    return groups


def sliding_tiles(q, k, v, grid, tile, windows, before=0, after=0, mask=None, scale=None, summarize=False, rows=None):
    """One window for each head. `mask` is a key mask that broadcasts to (batch, 1, 1, keys)."""
    batch, heads, tokens, _ = q.shape
    bias = torch.zeros(batch, 1, 1, tokens, dtype=torch.float64, device=q.device)
    if mask is not None:
        bias = bias + additive(mask)
    groups = summary_groups(grid, tile, before) if summarize else []
    membership = torch.zeros(len(groups), tokens, dtype=torch.float64, device=q.device)
    for number, group in enumerate(groups):
        membership[number, group] = 1
    weights = membership * bias.exp()
    counts = weights.sum(-1, keepdim=True)
    means = weights / counts.clamp_min(1e-300)
    bias = torch.cat([bias, counts.log().transpose(-1, -2)], -1)
    outputs = []
    for head, window in enumerate(windows):
        shared = head // (heads // k.shape[1])
        keys, values = (x[:, shared, None].double() for x in (k, v))
        keys, values = (torch.cat([x, means @ x], 2) for x in (keys, values))
        exact = window_mask(grid, tile, window, before, after, rows, q.device)
        visible = torch.cat([exact, ~exact[:, [group[0] for group in groups]]], 1)
        queries = q[:, head, None] if rows is None else q[:, head, None][:, :, rows]
        outputs.append(attention(queries, keys, values, bias + additive(visible), scale))
    return torch.cat(outputs, 1)
