"""An attention call as ComfyUI makes it, and its translation to and from a backend's `Call`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...backends.checks import make_call
from ...backends.contract import Call

Attention = Callable[..., Tensor]


@dataclass(slots=True)
class HostCall:
    """Tensors are (batch, tokens, heads * dim), or with `skip_reshape` (batch, heads, tokens, dim)."""

    func: Attention  # what the host would have run
    q: Tensor
    k: Tensor
    v: Tensor
    heads: int
    keywords: dict[str, Any]  # every other argument, known to us or not
    hidden_keys: range = range(0)  # text beyond `text_length`

    @property
    def queries(self) -> int:
        return self.q.shape[-2]

    @property
    def keys(self) -> int:
        return self.k.shape[-2]

    @property
    def head_dim(self) -> int:
        return self.q.shape[-1] if self.keywords.get("skip_reshape") else self.q.shape[-1] // self.heads

    @property
    def needs_full_precision(self) -> bool:
        keywords = self.keywords
        return not keywords.get("low_precision_attention", True) or keywords.get("attn_precision") == torch.float32

    def to_call(self) -> Call:
        """Views of the same tensors. Raises ValueError if they make no attention call that a backend knows."""
        q, k, v, mask = self.q, self.k, self.v, self._mask_with_hidden_keys()
        if not self.keywords.get("skip_reshape"):
            dim = self.head_dim
            q, k, v = (x.view(*x.shape[:2], x.shape[2] // dim, dim).transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]  # the host's first axis is the batch, where SDPA would see heads
        return make_call(q, k, v, mask=mask, scale=self.keywords.get("scale"))

    def to_host(self, output: Tensor) -> Tensor:
        return output if self.keywords.get("skip_output_reshape") else output.transpose(1, 2).flatten(2)

    def send_to(self, override: Attention | None) -> Tensor:
        """To another pack's override, or with None to the host's own function."""
        if override is None:
            return self.func(self.q, self.k, self.v, self.heads, **self.keywords)
        return override(self.func, self.q, self.k, self.v, self.heads, **self.keywords)

    def _mask_with_hidden_keys(self) -> Tensor | None:
        """For a sparse method, which needs every token in its place."""
        mask = self.keywords.get("mask")
        if not self.hidden_keys:
            return mask
        if mask is None:
            mask = torch.ones(1, 1, self.keys, dtype=torch.bool, device=self.k.device)
        mask = mask.expand(*mask.shape[:-1], self.keys).clone()
        hidden = False if mask.dtype == torch.bool else -torch.inf
        mask[..., self.hidden_keys.start : self.hidden_keys.stop] = hidden
        return mask

    def with_keys_removed(self) -> "HostCall":
        """For dense kernels, of which the fastest take no mask."""
        if not self.hidden_keys:
            return self

        def without(x: Tensor, axis: int) -> Tensor:
            ahead, _, behind = x.tensor_split([self.hidden_keys.start, self.hidden_keys.stop], axis)
            return torch.cat([ahead, behind], axis)

        mask = self.keywords.get("mask")
        keywords = self.keywords | {"mask": None if mask is None else without(mask, -1)}
        return replace(self, k=without(self.k, -2), v=without(self.v, -2), keywords=keywords, hidden_keys=range(0))

    def count_hidden_keys(self) -> int:
        """Those that the model's own mask left visible, in the batch row with most. Waits for the device."""
        mask = self.keywords.get("mask")
        if mask is None:
            return len(self.hidden_keys)
        mask = mask[..., self.hidden_keys.start : self.hidden_keys.stop]
        visible = mask if mask.dtype == torch.bool else mask.exp() > 0
        return int(visible.sum(-1).max())
