"""An attention call as ComfyUI makes it, and its translation to and from a backend's `Call`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...backends.checks import make_call
from ...backends.contract import Call
from .. import host
from ..host import Attention

# Models pass these by position or by name.
_AFTER_QKV = ("heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")


@dataclass(slots=True)
class HostCall:
    """Tensors are (batch, tokens, heads * dim), or with `skip_reshape` (batch, heads, tokens, dim).

    Some models hand them over in containers, so that whoever computes the call can free them early. So this
    never keeps a tensor that it found in one.
    """

    func: Attention  # what the host would have run
    inputs: tuple[Any, Any, Any]  # q, k and v, or their containers
    positional: tuple[Any, ...]  # the other arguments as they were given, known to us or not
    keywords: dict[str, Any]
    named: dict[str, Any]  # the same, all by name
    dispatcher: Attention | None = None  # with containers: the host's wrapper of `func`, which takes them
    hidden_keys: range = range(0)  # text beyond `text_length`

    @classmethod
    def of(
        cls,
        func: Attention,
        inputs: tuple[Any, Any, Any],
        positional: tuple[Any, ...],
        keywords: dict[str, Any],
        dispatcher: Attention | None = None,
    ) -> "HostCall":
        named = dict(zip(_AFTER_QKV, positional, strict=False), **keywords)
        return cls(func, inputs, positional, keywords, named, dispatcher)

    @property
    def q(self) -> Tensor:
        return self.inputs[0] if self.dispatcher is None else self.inputs[0].peek()

    @property
    def k(self) -> Tensor:
        return self.inputs[1] if self.dispatcher is None else self.inputs[1].peek()

    @property
    def v(self) -> Tensor:
        return self.inputs[2] if self.dispatcher is None else self.inputs[2].peek()

    @property
    def heads(self) -> int:
        return self.named["heads"]

    @property
    def queries(self) -> int:
        return self.q.shape[-2]

    @property
    def keys(self) -> int:
        return self.k.shape[-2]

    @property
    def head_dim(self) -> int:
        return self.q.shape[-1] if self.named.get("skip_reshape") else self.q.shape[-1] // self.heads

    @property
    def is_upcast(self) -> bool:
        """Whether the host would compute these 16-bit tensors' scores in float32."""
        return host.upcasts(self.func, self.named.get("attn_precision"), self.q.dtype)

    @property
    def needs_full_precision(self) -> bool:
        named = self.named
        is_marked = not named.get("low_precision_attention", True) or named.get("attn_precision") == torch.float32
        return is_marked or self.is_upcast

    def to_call(self) -> Call:
        """Views of the same tensors, unless upcast. Raises ValueError if they make no call that a backend knows."""
        q, k, v, mask = self.q, self.k, self.v, self._mask_with_hidden_keys()
        if self.is_upcast:
            q, k, v = q.float(), k.float(), v.float()
        if not self.named.get("skip_reshape"):
            dim = self.head_dim
            q, k, v = (x.view(*x.shape[:2], x.shape[2] // dim, dim).transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]  # the host's first axis is the batch, where SDPA would see heads
        return make_call(q, k, v, mask=mask, scale=self.named.get("scale"))

    def finish(self, output: Tensor) -> Tensor:
        """Our result in the host's form. The inputs go first, since that may take a copy."""
        if self.is_upcast:
            output = output.to(self.q.dtype)
        self._take()
        return output if self.named.get("skip_output_reshape") else output.transpose(1, 2).flatten(2)

    def send_to(self, override: Attention | None) -> Tensor:
        """As the host would without us: to another pack's override, or with None to its own function."""
        positional, keywords = self.positional, self.keywords
        if self.dispatcher is not None:
            takes_containers = self.dispatcher if override is None else getattr(override, "container_function", None)
            if takes_containers is not None:
                return takes_containers(*self.inputs, *positional, **keywords)
        if override is None:
            return self.func(*self.inputs, *positional, **keywords)
        return override(self.func, *self._take(), *positional, **keywords)

    def remove_hidden_keys(self) -> None:
        """For dense kernels, of which the fastest take no mask."""
        hidden, self.hidden_keys = self.hidden_keys, range(0)
        if not hidden:
            return

        def without(x: Tensor, axis: int) -> Tensor:
            ahead, _, behind = x.tensor_split([hidden.start, hidden.stop], axis)
            return torch.cat([ahead, behind], axis)

        q, k, v = self.inputs
        if self.dispatcher is None:
            self.inputs = q, without(k, -2), without(v, -2)
        else:
            self.inputs = q, type(k)(without(k.take(), -2)), type(v)(without(v.take(), -2))
        if (mask := self.named.get("mask")) is not None:
            self.named = self.named | {"mask": without(mask, -1)}
            self.positional = (self.heads,)
            self.keywords = {name: value for name, value in self.named.items() if name != "heads"}

    def count_hidden_keys(self) -> int:
        """Those that the model's own mask left visible, in the batch row with most. Waits for the device."""
        mask = self.named.get("mask")
        if mask is None:
            return len(self.hidden_keys)
        mask = mask[..., self.hidden_keys.start : self.hidden_keys.stop]
        visible = mask if mask.dtype == torch.bool else mask.exp() > 0
        return int(visible.sum(-1).max())

    def _take(self) -> tuple[Tensor, ...]:
        return self.inputs if self.dispatcher is None else tuple(container.take() for container in self.inputs)

    def _mask_with_hidden_keys(self) -> Tensor | None:
        """For a sparse method, which needs every token in its place."""
        mask = self.named.get("mask")
        if not self.hidden_keys:
            return mask
        if mask is None:
            mask = torch.ones(1, 1, self.keys, dtype=torch.bool, device=self.k.device)
        mask = mask.expand(*mask.shape[:-1], self.keys).clone()
        hidden = False if mask.dtype == torch.bool else -torch.inf
        mask[..., self.hidden_keys.start : self.hidden_keys.stop] = hidden
        return mask
