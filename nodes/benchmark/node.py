"""The Attention Benchmark node."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from ...backends.caches import release_memory
from ...backends.contract import Call
from ...backends.dense import auto, neuron_bmm
from ...backends.dense.table import BACKENDS
from .. import host
from ..methods import METHODS
from .chart import draw_chart
from .contender import Contender
from .measure import leading_part, made_up_call, measure
from .results import Table
from .shape import AttentionShape, attention_shape

TABLE_EVENT = "attention_backends.benchmark"
WORKING_COPIES = 8  # of q: the inputs, the output, and room for a backend's own buffers
# A video has thousands of these blocks. Timing all would outlast the other backends, with no way to cancel.
TIMED_BMM_SCORES = 8 * neuron_bmm.MAX_SCORES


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
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def run(self, model: Any, latent: dict[str, Any], unique_id: str | None = None) -> dict[str, Any]:
        prompt, _ = host.running_node()

        def show(table: Table) -> None:
            host.send_to_editor(TABLE_EVENT, {"node": unique_id, "prompt": prompt, "table": asdict(table)})

        table = benchmark(attention_shape(model, latent), model.load_device, show)
        logging.getLogger("attention_backends").info("Attention Benchmark: %s", table)
        return {"ui": {"attention_benchmark": [asdict(table)]}, "result": (str(table), draw_chart(table))}


def benchmark(shape: AttentionShape, device: torch.device, show: Callable[[Table], None]) -> Table:
    """`show` gets the table as it grows, and once more at the end, also that of a cancelled run."""
    from comfy.model_management import free_memory, throw_exception_if_processing_interrupted
    from comfy.utils import ProgressBar

    free_memory(WORKING_COPIES * shape.bytes_of_q, device)
    call = made_up_call(shape, device)
    progress = ProgressBar(1 + len(BACKENDS) + len(METHODS))
    table = Table(str(shape), f"One attention call on {_device_name(device)}")
    try:
        for contender in _contenders(call, shape):
            throw_exception_if_processing_interrupted()
            measured = None
            if contender.attend is not None:
                show(table.with_status(f"measuring {contender.name}..."))
                part = contender.part or call
                measured = measure(contender.attend, part, throw_exception_if_processing_interrupted).scaled(part, call)
            table = table.with_row(contender.name, contender.kind, contender.note, measured, contender.caveat)
            progress.update(1)
    finally:
        release_memory()
        show(table if len(table.rows) == progress.total else table.with_status("stopped early"))
    return table


def _contenders(call: Call, shape: AttentionShape) -> Iterator[Contender]:
    from comfy.ldm.modules.attention import optimized_attention

    keywords = {"skip_reshape": True, "skip_output_reshape": True}
    attend = partial(optimized_attention, call.q, call.k, call.v, call.q.shape[1], **keywords)
    chosen = None if host.is_users_choice(optimized_attention) else auto.choose(call)
    note = f"What runs without a patch: {host.function_name(optimized_attention)}."
    yield Contender("ComfyUI", "host", note if chosen else f"{note} You chose it, so auto keeps it.", attend)
    for name, backend in BACKENDS.items():
        if reason := backend.unavailable(call.q.device) or backend.declines(call):
            yield Contender(name, "dense", reason)
        else:
            part = leading_part(call, TIMED_BMM_SCORES) if backend is neuron_bmm.NEURON_BMM else call
            note = f"Runs as {backend.describe(call)}."
            note += " The choice of auto." if backend is chosen else ""
            caveat = "" if part is call else "Estimated from a part of the call."
            yield Contender(name, "dense", note, partial(backend.attend, part), part, caveat)
    for method in METHODS.values():
        yield method.contender(call, shape)


def _device_name(device: torch.device) -> str:
    vendor = torch.get_device_module(device)
    return vendor.get_device_name(device) if hasattr(vendor, "get_device_name") else f"the {device.type.upper()}"
