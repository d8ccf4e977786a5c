"""A real out-of-memory error that leaves the rest of a shared card to other processes."""

import gc
from contextlib import contextmanager

import torch

GIB = 2**30
ROOM = 6 * GIB


@contextmanager
def limited_memory():
    if not torch.cuda.is_available():
        yield
        return
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + ROOM) / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def take_all_memory(call):
    """On a GPU it first takes all there is, so the next row runs only if that is given back."""
    sizes = [GIB // 4] * (8 * ROOM // GIB) if call.q.is_cuda else []
    return [torch.empty(size, dtype=torch.uint8, device=call.q.device) for size in (*sizes, 2**50)]
