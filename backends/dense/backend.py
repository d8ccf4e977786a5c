"""What a dense backend is."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..contract import Call
from .sequences import Sequences


@dataclass(frozen=True)
class Backend:
    """A dense backend. Its two questions get None, or a sentence of need, finding and remedy."""

    name: str
    unavailable: Callable[[torch.device], str | None]
    declines: Callable[[Call], str | None]
    attend: Callable[[Call], Tensor]
    describe: Callable[[Call], str]  # what computes this call, for the report
    attend_varlen: Callable[[Call, Sequences], Tensor] | None = None  # None: one `attend` for each sequence
