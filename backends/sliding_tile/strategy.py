"""FastVideo's mask-strategy files: one JSON object from "step_layer_head" to a window in 6x8x8 tiles."""

import itertools
import json
import math
import re
import reprlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from .geometry import WHOLE_AXIS, Thw
from .windows import MAX_SIZE

MAX_BYTES = 32 * 2**20  # the published file for HunyuanVideo has 4 MB

_KEY = re.compile("([0-9]{1,6})_([0-9]{1,6})_([0-9]{1,6})")
_FORMAT = 'A strategy is one JSON object of entries such as "0_0_0": [3, 3, 3], for each step, layer and head.'


@dataclass(frozen=True)
class Strategy:
    """A window for each step, layer and head. A size that spans the file's own canvas spans any canvas."""

    steps: int
    layers: int
    heads: int
    canvas_tiles: Thw  # the tile grid that the file was made for
    table: tuple[Thw, ...] = field(repr=False)  # in the order step, layer, head

    @cached_property
    def may_lack_dense_entry(self) -> bool:
        """No entry is as large as the canvas, or the largest could as well be a window, whose sizes are odd."""
        return (WHOLE_AXIS,) * 3 not in self.table or all(size % 2 for size in self.canvas_tiles)

    def row_at(self, progress: float) -> int:
        """The row nearest to `progress`, from 0 to 1 along the schedule. Row `i` lies at `i / steps`."""
        return min(max(math.floor(progress * self.steps + 0.5), 0), self.steps - 1)

    def windows(self, row: int, layer: int) -> tuple[Thw, ...]:
        if not (0 <= row < self.steps and 0 <= layer < self.layers):
            raise ValueError(
                f"The strategy has {self.steps} steps and {self.layers} layers, so none for step {row}, "
                f"layer {layer}. Use a file made for this model."
            )
        start = (row * self.layers + layer) * self.heads
        return self.table[start : start + self.heads]


def load_strategy(path: str | Path) -> Strategy:
    """Read and check a whole file. Whatever is wrong with it is a ValueError that names the cause."""
    path = Path(path)
    try:
        return _strategy(_entries(_read_pairs(path)))
    except ValueError as error:
        raise ValueError(f"Strategy file {path.name}: {error}") from None


def _read_pairs(path: Path) -> tuple[tuple[str, object], ...]:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_BYTES >> 20} MiB. Pick a strategy file.")
        # Pairs rather than a dict, which would hide a repeated key.
        pairs = json.loads(path.read_bytes(), object_pairs_hook=tuple)
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror}). Put it back, or pick another file.") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"it is cut short or is not JSON ({error}). Download it again, as the raw file and not as a web page. "
            "If you edited it, take out comments and trailing commas."
        ) from None
    if not isinstance(pairs, tuple) or not pairs:
        raise ValueError(f"it holds no entries. {_FORMAT}")
    return pairs


def _entries(pairs: tuple[tuple[str, object], ...]) -> dict[tuple[int, ...], Thw]:
    entries: dict[tuple[int, ...], Thw] = {}
    for key, value in pairs:
        if (match := _KEY.fullmatch(key)) is None:
            raise ValueError(f"the key {reprlib.repr(key)} is not step_layer_head. {_FORMAT}")
        if not (isinstance(value, list) and len(value) == 3 and all(map(_is_size, value))):
            raise ValueError(
                f'"{key}" is {reprlib.repr(value)}. A window is three whole numbers from 1 to {MAX_SIZE}, '
                "such as [3, 3, 3]."
            )
        window = int(value[0]), int(value[1]), int(value[2])
        if entries.setdefault(tuple(map(int, match.groups())), window) != window:
            raise ValueError(f'"{key}" is given twice, with different windows. Keep one of them.')
    return entries


def _is_size(value: object) -> bool:
    return type(value) in (int, float) and value in range(1, MAX_SIZE + 1)


def _strategy(entries: dict[tuple[int, ...], Thw]) -> Strategy:
    steps, layers, heads = (max(axis) + 1 for axis in zip(*entries, strict=True))
    places = itertools.product(range(steps), range(layers), range(heads))
    if len(entries) < steps * layers * heads:
        missing = "_".join(map(str, next(place for place in places if place not in entries)))
        raise ValueError(
            f'"{missing}" is missing: {steps} steps, {layers} layers and {heads} heads need '
            f"{steps * layers * heads:,} entries, and it has {len(entries):,}. Add them, or download it again."
        )
    distinct = set(entries.values())
    # Dense entries are written as the whole tile grid, so the largest sizes are the canvas.
    t, h, w = (max(axis) for axis in zip(*distinct, strict=True))
    portable = {window: _with_whole_axes(window, (t, h, w)) for window in distinct}
    return Strategy(steps, layers, heads, (t, h, w), tuple(portable[entries[place]] for place in places))


def _with_whole_axes(window: Thw, canvas_tiles: Thw) -> Thw:
    t, h, w = (WHOLE_AXIS if size == tiles else size for size, tiles in zip(window, canvas_tiles, strict=True))
    return t, h, w
