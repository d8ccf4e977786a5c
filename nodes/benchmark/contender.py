"""One way to compute the benchmark's call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...backends.contract import Call
from ...backends.sparse.executor_choice import Executor
from .results import Kind


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Kind
    note: str
    attend: Callable[[], Tensor] | None = None  # None: it cannot run, and `note` says why
    part: Call | None = None  # what `attend` computes, if not the whole call
    caveat: str = ""  # what its figures must not be read without


def sparse_contender(
    name: str, executor: Executor[Any, Any], attend: Callable[[], Tensor], cost: str, *, is_small: bool
) -> Contender:
    caveat = f"{cost} Its error is for made-up data; a run reports the real one."
    if is_small:
        caveat += " At this size a run stays dense, unless you lower min_tokens."
    return Contender(name, "sparse", f"Executor: {executor.name}. {executor.note or ''}".strip(), attend, caveat=caveat)
