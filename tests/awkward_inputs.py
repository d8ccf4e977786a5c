"""Seeded draws of what a caller may hand over: any mask, any address, autocast, and any neighbour in the batch."""

import math
import random

import torch

OFFSETS = (0.0, 3.7, 300.0, -300.0, 3e4, -3e4, 1e5, -1e5, 1e9, -1e9, -math.inf)  # minus infinity: the lowest value
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Draw:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.mask_dtype = (*FLOATS, torch.bool)[seed % 5]
        self.offset = OFFSETS[seed % len(OFFSETS)]
        self.weights = self.random.choice(["equal", "equal", "noise", "slope", "spike"])
        self.holes = self.random.choice([None, "infinite", "lowest"])

    @property
    def is_soft(self):
        return self.mask_dtype != torch.bool and self.weights != "equal"

    def mask(self, shape, device):
        hidden = torch.rand(shape, generator=self.generator) < 0.3
        if self.mask_dtype == torch.bool:
            return self.misplaced(~hidden.to(device))
        limits, key = torch.finfo(self.mask_dtype), torch.arange(shape[-1], dtype=torch.float64)
        weights = {
            "equal": 0 * key,
            "noise": 2 * torch.randn(shape, generator=self.generator, dtype=torch.float64),
            "slope": self.random.choice([0.707, -0.707]) * key,
            "spike": 1e5 * (key == self.random.randrange(shape[-1])).double(),
        }[self.weights]
        mask = (weights + self.offset).clamp(limits.min, limits.max).expand(shape).to(self.mask_dtype)
        if self.holes:
            mask = mask.masked_fill(hidden, -math.inf if self.holes == "infinite" else limits.min)
        return self.misplaced(mask.to(device))

    def misplaced(self, x):
        """The same numbers, perhaps at an odd address and with gaps between rows."""
        start, gap = self.random.choice([(0, 0), (1, 0), (3, 0), (4, 0), (0, 1), (2, 4)])
        shape = (*x.shape[:-1], x.shape[-1] + gap)
        return x.new_empty(start + math.prod(shape))[start:].view(shape)[..., : x.shape[-1]].copy_(x)

    def qkv(self, q, k, v):
        """Misplaced copies. Only the first batch entry keeps its numbers."""
        copies = [self.misplaced(x) for x in (q, k, v)]
        which, factor = self.random.choice([(0, math.nan), (1, math.nan), (1, 1000.0), (2, 1000.0)])
        copies[which][1:] *= factor
        return copies

    def autocast(self, device):
        dtype = self.random.choice([torch.float16, torch.bfloat16])
        return torch.autocast(device.type, dtype, enabled=self.random.random() < 0.5)


def without_offset(mask, queries=None):
    """The same softmax in a form that float64 can add to scores. With `queries`, the mask becomes causal."""
    if mask.dtype == torch.bool:
        return mask
    bias = mask.double()
    if queries is not None:
        bias = bias.where(torch.ones(queries, mask.shape[-1], dtype=torch.bool, device=mask.device).tril(), -math.inf)
    return bias - bias.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
