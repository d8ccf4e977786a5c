"""Every dense backend. The node's dropdown and the conformance tests follow from this table."""

from .backend import Backend
from .flash import FLASH
from .kitchen_int8 import KITCHEN_INT8
from .neuron_bmm import NEURON_BMM
from .npu import NPU
from .pytorch import PYTORCH
from .sage import SAGE
from .triton_backends import TRITON_AMD, TRITON_NVIDIA

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (FLASH, TRITON_AMD, TRITON_NVIDIA, NPU, NEURON_BMM, PYTORCH, KITCHEN_INT8, SAGE)
}
