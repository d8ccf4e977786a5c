"""ComfyUI's attention override, and the order in which a call is offered around."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...backends.sparse.method import SparsePass
from ...backends.sparse.report import Report
from .. import host
from .dense_route import DenseRoute
from .host_call import Attention, HostCall

SLOT = "optimized_attention_override"
CHUNKED_SLOT = "chunked_attention_override"
ROUTER = "attention_backends_router"
EARLIER_NODE = "the earlier Attention Backend node"


class Router:
    """One node's part in one model call. It travels in that call's options, so threads share nothing."""

    def __init__(
        self, report: Report, dense: DenseRoute, sparse: SparsePass[Any] | None, double_layers: int = 0
    ) -> None:
        self.double_layers = double_layers
        self.report = report
        self.dense = dense
        self.sparse = sparse
        self.earlier: Router | None = None
        self.other_override: Attention | None = None
        self.is_outermost = True
        self.most_keys = 0
        self._unrecorded = host.unrecorded_allocations()

    def install(self, options: dict[str, Any]) -> dict[str, Any]:
        """A copy of the options with this router on top of whatever holds the slot."""
        options = dict(options)
        if options.get(SLOT) is _uncompiled_override():
            self.earlier = earlier = options[ROUTER]
            earlier.is_outermost = False
        else:
            self.other_override = options.get(SLOT)
        if self.dense.backend is not None or self.sparse is not None:
            # It would take calls ahead of us. Its node also holds the ordinary slot, and gets its turn there.
            options.pop(CHUNKED_SLOT, None)
        return options | {SLOT: _uncompiled_override(), ROUTER: self}

    def attend(self, call: HostCall) -> Tensor:
        self.most_keys = max(self.most_keys, call.keys)
        with self._unrecorded():
            outcome = self._compute(call)
        # Outside the pause, which cannot be nested: the next in line may pause too.
        return outcome if isinstance(outcome, Tensor) else self._pass_on(call, outcome)

    def _compute(self, call: HostCall) -> Tensor | str:
        """The output, or why the call is passed on."""
        outcome = "" if self.sparse is None else self.sparse.attend(call, self._layer(call))
        if isinstance(outcome, Tensor):
            return outcome
        if self.dense.backend is None and (self.earlier or self.other_override or host.is_users_choice(call.func)):
            return outcome
        computed = self.dense.attend(call)
        if isinstance(computed, str):
            return computed
        output, description = computed
        self.report.count(description, outcome)
        return output

    def _layer(self, call: HostCall) -> int | None:
        options = call.keywords["transformer_options"]
        if (index := options.get("block_index")) is None:
            return None
        return index + (self.double_layers if options.get("block_type") == "single" else 0)

    def _pass_on(self, call: HostCall, reason: str) -> Tensor:
        if self.earlier is not None:
            self.report.count(EARLIER_NODE, reason)
            return self.earlier.attend(call)
        if self.other_override is not None:
            self.report.count(override_name(self.other_override), reason)
        else:
            self.report.count(f"ComfyUI's {host.function_name(call.func)}", reason)
        return call.with_keys_removed().send_to(self.other_override)


def override_name(other: Attention) -> str:
    return f"another node's override ({host.function_name(other)})"


def override(
    func: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **keywords: Any,
) -> Tensor:
    """The host passes these by position or by name, so the names are its own."""
    keywords.update(
        mask=mask, attn_precision=attn_precision, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape
    )
    call = HostCall(func, q, k, v, heads, keywords)
    router = (keywords.get("transformer_options") or {}).get(ROUTER)
    return call.send_to(None) if router is None else router.attend(call)


@cache
def _uncompiled_override() -> Callable[..., Tensor]:
    """Traced, it would keep its first step's decisions. Being one object for ever, it never causes a recompile."""
    return torch.compiler.disable(override)
