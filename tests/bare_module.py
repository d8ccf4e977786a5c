"""The smallest target of `apply`, its input, and settings under which it is sparse."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from tiny_pipelines import MIN_TOKENS

ADAPTIVE = {"density": 0.4, "min_tokens": MIN_TOKENS}


class Attention(torch.nn.Module):
    def forward(self, x, timestep=None, **options):
        return scaled_dot_product_attention(x, x, x, **options)


def tokens(seed=0):
    return torch.randn(1, 2, 768, 16, generator=torch.Generator().manual_seed(seed))
