"""The Attention Benchmark node."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...backends import auto
from ...backends.contract import Call
from ...backends.sliding_tile import executors
from ...backends.sliding_tile.call import SparseCall
from ...backends.sliding_tile.geometry import Tiling, TokenLayout
from ...backends.sliding_tile.selection import select_windows
from ...backends.table import BACKENDS
from ..host import function_name, is_users_choice
from ..settings import Settings
from .chart import draw_chart
from .measure import made_up_call, measure
from .shape import AttentionShape, attention_shape
from .table import Kind, Row, Table, timed_row

WORKING_COPIES = 8  # of q: the inputs, the output, and room for a backend's own buffers


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Kind
    note: str
    attend: Callable[[], Tensor] | None = None  # None: it cannot run, and `note` says why


class AttentionBenchmark:
    DESCRIPTION = (
        "Times every attention backend that this machine has, on the attention shape of this model and latent, "
        "beside what ComfyUI would use. It says how to get the ones that are missing."
    )
    SEARCH_ALIASES = ("attention speed", "compare attention", "fastest attention")
    CATEGORY = "model/patch"
    FUNCTION = "run"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING", "IMAGE")
    RETURN_NAMES = ("table", "chart")
    OUTPUT_TOOLTIPS = ("Each backend's time, memory and error, or why it did not run.", "The times as a bar chart.")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "Gives the heads and the data type. Its weights are not run."}),
                "latent": ("LATENT", {"tooltip": "Gives the size. Connect the latent that the sampler gets."}),
            }
        }

    def run(self, model: Any, latent: dict[str, Any]) -> dict[str, Any]:
        table = benchmark(attention_shape(model, latent), model.load_device)
        logging.getLogger("attention_backends").info("Attention Benchmark: %s", table)
        return {"ui": {"attention_benchmark": [asdict(table)]}, "result": (str(table), draw_chart(table))}


def benchmark(shape: AttentionShape, device: torch.device) -> Table:
    import comfy.model_management as host
    from comfy.utils import ProgressBar

    q_bytes = shape.batch * shape.tokens * shape.heads * shape.head_dim * shape.dtype.itemsize
    host.free_memory(WORKING_COPIES * q_bytes, device)
    call = made_up_call(shape, device)
    progress = ProgressBar(len(BACKENDS) + 2)
    rows: list[Row] = []
    try:
        for contender in _contenders(call, TokenLayout(shape.grid_thw)):
            host.throw_exception_if_processing_interrupted()
            name, kind, note = contender.name, contender.kind, contender.note
            if contender.attend is None:
                rows.append(Row(name, kind, note))
            else:
                measured = measure(contender.attend, call, host.throw_exception_if_processing_interrupted)
                host_seconds = rows[0].seconds if rows else None
                rows.append(timed_row(name, kind, note, measured, host_seconds or measured.seconds))
            progress.update(1)
    finally:
        executors.release_caches()
    rows[1:] = sorted(rows[1:], key=lambda row: row.seconds or torch.inf)
    return Table(str(shape), f"One attention call on {_device_name(device)}", tuple(rows))


def _contenders(call: Call, layout: TokenLayout) -> Iterator[Contender]:
    from comfy.ldm.modules.attention import optimized_attention

    keywords = {"skip_reshape": True, "skip_output_reshape": True}
    attend = partial(optimized_attention, call.q, call.k, call.v, call.q.shape[1], **keywords)
    chosen = None if is_users_choice(optimized_attention) else auto.choose(call)
    note = f"What runs without a patch: {function_name(optimized_attention)}."
    yield Contender("ComfyUI", "host", note if chosen else f"{note} You chose it, so auto keeps it.", attend)
    for name, backend in BACKENDS.items():
        if reason := backend.unavailable(call.q.device) or backend.declines(call):
            yield Contender(name, "dense", reason)
        else:
            choice = " The choice of auto." if backend is chosen else ""
            yield Contender(name, "dense", f"Runs as {backend.describe(call)}.{choice}", partial(backend.attend, call))
    yield _sliding_tile(call, layout)


def _sliding_tile(call: Call, layout: TokenLayout) -> Contender:
    if layout.grid_thw[0] == 1:
        return Contender("sliding_tile", "sparse", "It is for video, and this latent has one frame.")
    defaults = Settings()
    tiling = Tiling(layout, defaults.tile_for(layout.grid_thw))
    windows = select_windows(call, tiling, defaults.density, defaults.summarize)
    sparse = SparseCall(call, tiling, windows, defaults.summarize)
    executor = executors.choose(sparse)
    density = sum(map(tiling.density, windows)) / len(windows)
    note = (
        f"Executor: {executor.name}. Density {density:.2f}, without the time to choose windows. "
        f"Its error is for made-up data; a run reports the real one. {executor.note or ''}"
    )
    return Contender("sliding_tile", "sparse", note.strip(), partial(executor.attend, sparse))


def _device_name(device: torch.device) -> str:
    vendor = torch.get_device_module(device)
    return vendor.get_device_name(device) if hasattr(vendor, "get_device_name") else f"the {device.type.upper()}"
