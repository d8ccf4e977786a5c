"""What the picture on the settings node draws. The browser knows no window rules: it asks the real ones here."""

from typing import Any

from ...backends.sliding_tile.geometry import Thw, Tiling, TokenSequence, window_starts
from ...backends.sliding_tile.windows import (
    MAX_HEADS,
    WindowSpec,
    format_windows,
    parse_tile,
    parse_windows,
)
from ...backends.sparse.layer_list import parse_layers
from .. import host
from .tile_settings import TileSettings

ROUTE = "/attention_backends/preview"
EXAMPLE_GRID: Thw = (21, 45, 80)  # Wan at 720p and 81 frames, drawn until a run has shown the real grid
MAX_GRID_AXIS = 2048


def describe_picture(
    windows: str | list[Thw] = "auto",
    tile: str = "auto",
    dense_layers: str = "",
    grid: Thw = EXAMPLE_GRID,
    heads: int = 0,
) -> dict[str, Any]:
    """The tiles and every head's window. `grid` and `heads` come from the last run; 0 heads means not yet known."""
    grid_t, grid_h, grid_w = map(int, grid)
    if not (0 < min(grid) <= max(grid) <= MAX_GRID_AXIS and 0 <= heads <= MAX_HEADS):
        raise ValueError(f"The picture shows at most {MAX_GRID_AXIS} tokens on an axis, and {MAX_HEADS} heads.")
    sequence = TokenSequence((grid_t, grid_h, grid_w))
    spec = parse_windows(windows)
    tiling = Tiling(sequence, TileSettings(windows=spec, tile=parse_tile(tile)).tile_for(sequence.grid_thw))
    parse_layers(dense_layers)

    labelled, mistake = _typed_heads(spec), None
    has_mean = not (spec.numbered and spec.rest)  # "rest" stands for an unknown number of heads
    if heads and not spec.is_auto:
        try:
            labelled = [(f"Head {head}", window) for head, window in enumerate(spec.for_heads(heads))]
            has_mean = True
        except ValueError as error:
            mistake = f"{error} (That is the model of the last run.)"

    extents = [tiling.extent(window) for _, window in labelled]
    shapes = {extent: _describe_window(extent, tiling) for extent in set(extents)}
    densities = [shapes[extent]["density"] for extent in extents]
    return {
        "grid": sequence.grid_thw,
        "tile": tiling.tile_thw,
        "auto": spec.is_auto,
        "heads": [{"label": label, **shapes[extent]} for (label, _), extent in zip(labelled, extents, strict=True)],
        "density": sum(densities) / len(densities) if densities and has_mean else None,
        "mistake": mistake,
    }


def _typed_heads(spec: WindowSpec) -> list[tuple[str, Thw]]:
    heads = [(f"Head {head}", window) for head, window in spec.numbered]
    return [*heads, ("Other heads" if heads else "Every head", spec.rest)] if spec.rest else heads


def _describe_window(window: Thw, tiling: Tiling) -> dict[str, Any]:
    return {
        "text": format_windows([window], tiling),
        "density": tiling.density(window),
        "extent": tiling.extent(window),
        "starts": [window_starts(*axis).tolist() for axis in zip(tiling.tiles_thw, window, strict=True)],
    }


def register_route() -> None:
    """Does nothing outside a running ComfyUI."""
    server = host.server()
    if server is None:
        return
    import asyncio

    from aiohttp import web

    @server.routes.post(ROUTE)
    async def preview(request: web.Request) -> web.Response:
        try:
            fields = await request.json()
            return web.json_response(await asyncio.to_thread(describe_picture, **fields))
        except ValueError as error:
            # Half-typed text is the normal case here, and an error status would fill the browser's console.
            return web.json_response({"mistake": str(error)})
        except TypeError as error:
            raise web.HTTPBadRequest(
                text=f"Send windows, tile, dense_layers, grid and heads as JSON: {error}"
            ) from None
