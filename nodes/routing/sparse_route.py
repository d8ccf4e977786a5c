"""Decides which attention calls are sparse, finds their windows, and runs them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...backends.contract import BackendError, Call
from ...backends.sliding_tile import executors
from ...backends.sliding_tile.geometry import Thw, Tiling, TokenSequence, tiling_of
from ...backends.sliding_tile.selection import select_windows
from ...backends.sliding_tile.tile_call import TileCall
from ...backends.sparse.sampled_error import sampled_error
from ...backends.torch_modes import own_dtypes_and_devices
from ..cadence import STEPS_PER_ERROR_SAMPLE, STEPS_PER_SELECTION
from ..report import Report
from ..schedule import Schedule
from ..sliding_tile.tile_record import LayerWindows, SparseRecord
from ..sliding_tile.tile_settings import Settings
from .families import VideoModel, VideoSequence
from .host_call import HostCall

NOT_VIDEO = "not video self-attention"
OUTSIDE_SCHEDULE = "outside start_percent to end_percent"
NO_TEXT = "text_length did nothing: this model has no text in its video self-attention."


class SparseRun:
    """What lasts for one sampling run. Nothing lasts longer, so a seed repeats whatever ran before."""

    def __init__(self, settings: Settings, schedule: Schedule, report: Report, strict: bool) -> None:
        self.settings = settings
        self.schedule = schedule
        self.report = report
        self.strict = strict
        self.record = SparseRecord(settings)
        self.reached_schedule = False
        self.selected: dict[tuple[Hashable, Thw, int], LayerWindows] = {}  # by prompt, grid and layer

    def misses_whole_schedule(self) -> bool:
        return bool(self.record.videos) and not self.reached_schedule and self.schedule.is_whole

    def note_unused_text_length(self) -> None:
        if self.settings.text_length >= 0 and not self.record.hidden_text and NO_TEXT not in self.report.notes:
            self.report.note("text_length did nothing: no call was recognised as video self-attention.")


@dataclass(frozen=True)
class Prompt:
    """One of the prompts that ComfyUI has stacked in a batch."""

    key: Hashable
    positive: bool


class SparsePass:
    """One call of the model, on one thread."""

    def __init__(
        self, run: SparseRun, model: VideoModel, sequence: VideoSequence, sigma: float, options: Mapping[str, Any]
    ) -> None:
        settings, schedule = run.settings, run.schedule
        self.run = run
        self.model = model
        self.sequence = sequence
        self.step = schedule.step(sigma)
        self.is_scheduled = schedule.is_between(settings.start_percent, settings.end_percent, sigma)
        self.samples_error = (self.step - min(run.record.steps.copy(), default=self.step)) % STEPS_PER_ERROR_SAMPLE == 0
        self.strategy_row = 0 if settings.strategy is None else settings.strategy.row_at(schedule.progress(sigma))
        kinds = options.get("cond_or_uncond", [0])
        self.prompts = [Prompt(key, kind == 0) for key, kind in zip(options.get("uuids", kinds), kinds, strict=False)]
        self.layer_order = sorted([*range(model.layers), *sequence.repeated_layers])
        self.video_calls = 0
        self.counts_layers = False
        self.errors: list[tuple[int, Tensor]] = []

    def attend(self, call: HostCall) -> Tensor | str:
        """The output, or why the call stays dense. Either way, text beyond `text_length` is marked as hidden."""
        settings = self.run.settings
        layout = self._layout(call)
        if isinstance(layout, str):
            return layout
        self._cap_text(call)
        layer = self._next_layer(call)
        if layout.tokens < settings.min_tokens:
            return f"{layout.tokens} tokens are fewer than min_tokens"
        # Ahead of the schedule, so that a tile that is too small is refused now and not after the dense steps.
        tiling = tiling_of(layout, settings.tile_for(layout.grid_thw))
        if not self.is_scheduled:
            return OUTSIDE_SCHEDULE
        if layer is None:
            return "its layer is not known"
        if layer in settings.dense_layers:
            return "in dense_layers"
        dense = call.with_keys_masked().to_call()
        if (refusal := executors.declines(dense)) is not None:
            if self.run.strict:
                raise BackendError(f"Attention Backend (strict): sliding_tile cannot compute this call. {refusal}")
            return refusal
        qk_8bit = settings.qk_8bit and not call.needs_full_precision
        if settings.qk_8bit and not qk_8bit:
            self.run.report.note("qk_8bit was not used for calls that the model marks as needing full precision.")
        with own_dtypes_and_devices(dense.q.device):
            output = self._attend_sparsely(dense, tiling, layer, qk_8bit)
        return "its windows cover the whole video" if output is None else call.to_host(output)

    def finish(self) -> None:
        """After the model has returned. The errors are read here so that no attention call waits for the device."""
        report, settings = self.run.report, self.run.settings
        if self.is_scheduled:
            self.run.reached_schedule = True
        if self.errors:
            layers, errors = zip(*self.errors, strict=True)
            self.run.record.add_errors(zip(layers, torch.stack(errors).tolist(), strict=True))
            self.errors.clear()
        names_layers = settings.dense_layers or settings.strategy is not None
        if self.counts_layers and names_layers and self.video_calls != len(self.layer_order):
            report.warn(
                f"dense_layers and strategies could not be matched to layers: {self.model.family.name} reports no "
                f"layer numbers here, and made {self.video_calls} video self-attention calls instead of "
                f"{len(self.layer_order)}. They were applied in call order. Remove nodes that skip or repeat layers."
            )

    def _layout(self, call: HostCall) -> TokenSequence | str:
        sequence, tokens = self.sequence, call.keys
        if call.heads != self.model.heads or sequence.head_dim not in (None, call.head_dim):
            return NOT_VIDEO
        if call.queries != tokens:
            is_part = sequence.layout(tokens) is not None and tokens not in sequence.lookalikes
            return "the model splits its queries, as LTX does for weighted guides" if is_part else NOT_VIDEO
        layout = sequence.layout(tokens)
        if tokens in sequence.lookalikes:
            return NOT_VIDEO if layout is None else f"other attention also has {tokens} tokens, and looks the same"
        if layout is None and tokens > len(sequence.text):
            return f"it has {tokens} tokens, where {sequence.known_tokens} were expected"
        return layout or NOT_VIDEO

    def _cap_text(self, call: HostCall) -> None:
        text_length, text = self.run.settings.text_length, self.sequence.text
        if text_length < 0:
            return
        if not text:
            self.run.report.note(NO_TEXT)
            return
        call.hidden_keys = max(text[text_length:], call.hidden_keys, key=len)  # a later node may have a cap too
        if self.video_calls == 0:
            self.run.record.hidden_text.add(call.count_hidden_keys() if call.hidden_keys else 0)

    def _next_layer(self, call: HostCall) -> int | None:
        """The host's own number if it gives one, otherwise by the order of this model call's video calls."""
        position, self.video_calls = self.video_calls, self.video_calls + 1
        options = call.keywords["transformer_options"]
        if (index := options.get("block_index")) is not None:
            return index + (self.model.double_layers if options.get("block_type") == "single" else 0)
        self.counts_layers = True
        return self.layer_order[position] if position < len(self.layer_order) else None

    def _attend_sparsely(self, dense: Call, tiling: Tiling, layer: int, qk_8bit: bool) -> Tensor | None:
        prompts = self.prompts if dense.q.shape[0] % len(self.prompts) == 0 else self.prompts[:1]
        parts = _split_batch(dense, len(prompts))
        used = [self._windows(part, tiling, layer, prompt) for part, prompt in zip(parts, prompts, strict=True)]
        if all(tiling.extent(window) == tiling.tiles_thw for each in used for window in each.windows):
            return None
        calls = [
            TileCall(part, tiling, each.windows, self.run.settings.summarize, qk_8bit)
            for part, each in zip(parts, used, strict=True)
        ]
        if all(call.windows == calls[0].windows for call in calls):
            calls = [replace(calls[0], dense=dense)]
        output = self._execute(dense, calls)
        for prompt, each in zip(prompts, used, strict=True):
            self.run.record.add_windows(self.step, layer, each, positive=prompt.positive)
        if self.samples_error:
            self.errors.append((layer, sampled_error(dense, tiling.sequence.video, output, self._seed(layer))))
        return output

    def _windows(self, part: Call, tiling: Tiling, layer: int, prompt: Prompt) -> LayerWindows:
        run, settings = self.run, self.run.settings
        if settings.strategy is not None:
            run.record.strategy_rows.setdefault(self.step, self.strategy_row)
            return LayerWindows(tiling, self.step, settings.strategy.windows(self.strategy_row, layer))
        if not settings.windows.is_auto:
            return LayerWindows(tiling, self.step, settings.windows.for_heads(self.model.heads))
        # Each prompt has its own windows. ComfyUI batches prompts by the memory that is free, and spreads them
        # over threads, so a shared choice would depend on what ran before.
        key = prompt.key, tiling.sequence.grid_thw, layer
        if key not in run.selected or abs(self.step - run.selected[key].step) >= STEPS_PER_SELECTION:
            windows = select_windows(part, tiling, settings.density, settings.summarize, self._seed(layer))
            run.selected[key] = LayerWindows(tiling, self.step, windows)
        return run.selected[key]

    def _execute(self, dense: Call, calls: Sequence[TileCall]) -> Tensor:
        executor = executors.choose(calls[0])
        self.run.report.count(f"sliding tiles, {executor.name} executor")
        if executor.note:
            self.run.report.note(executor.note)
        if len(calls) == 1:
            return executor.attend(calls[0])
        output = dense.new_output()
        for rows, call in zip(output.chunk(len(calls)), calls, strict=True):
            rows.copy_(executor.attend(call))
        return output

    def _seed(self, layer: int) -> int:
        return self.step * self.model.layers + layer


def _split_batch(call: Call, parts: int) -> list[Call]:
    if parts == 1:
        return [call]
    masks = [call.mask] * parts if call.mask is None or len(call.mask) == 1 else call.mask.chunk(parts)
    pieces = zip(call.q.chunk(parts), call.k.chunk(parts), call.v.chunk(parts), masks, strict=True)
    return [replace(call, q=q, k=k, v=v, mask=mask) for q, k, v, mask in pieces]
