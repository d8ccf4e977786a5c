"""Every dense backend. The node's dropdown and the conformance tests follow from this table."""

from .contract import Backend
from .flash import FLASH
from .neuron_bmm import NEURON_BMM
from .npu import NPU
from .pytorch import PYTORCH

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (FLASH, NPU, NEURON_BMM, PYTORCH)}
