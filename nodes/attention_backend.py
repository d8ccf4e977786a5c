"""The "Attention Backend" node."""

from contextlib import suppress
from typing import Any

from ..backends.contract import BackendError
from ..backends.dense.table import BACKENDS
from .routing.families import UnknownLayout, recognise
from .routing.run import Patch
from .sliding_tile.tile_settings import SETTINGS_TYPE, Settings

AUTO = "auto"
SLIDING_TILE = "sliding_tile"


class AttentionBackendPatch:
    CATEGORY = "model/patch"
    DESCRIPTION = (
        "Chooses what computes this model's attention. sliding_tile makes video models faster by skipping distant "
        "tokens; the other backends are exact. After each run the node reports what ran."
    )
    SEARCH_ALIASES = ("sliding tile attention", "sparse attention", "flash attention", "triton", "speed up")
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The patched model. The input model is left as it was.",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        backend = (
            "auto: the fastest exact backend, unless an earlier node or a launch flag has chosen one. "
            "sliding_tile: sparse attention for video models, faster and approximate. The others are exact, "
            "and need their hardware."
        )
        strict = (
            "Off: a backend that this machine lacks gives way to auto, with a notice. "
            "On: that is an error, and so is any call that the backend cannot compute."
        )
        settings = "From Sliding Tile Settings. Without it, sliding_tile uses that node's defaults."
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The model to patch."}),
                "backend": ([AUTO, SLIDING_TILE, *BACKENDS], {"default": AUTO, "tooltip": backend}),
                "strict": ("BOOLEAN", {"default": False, "tooltip": strict}),
            },
            "optional": {"settings": (SETTINGS_TYPE, {"tooltip": settings})},
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def patch(
        self,
        model: Any,
        backend: str = AUTO,
        strict: bool = False,
        settings: Settings | None = None,
        unique_id: str | None = None,
    ) -> tuple[Any]:
        notices = []
        if backend == SLIDING_TILE:
            settings = settings or Settings()
            with suppress(UnknownLayout):  # such a model runs dense, and the report says why
                settings.check_fit(recognise(model.get_model_object("diffusion_model")))
        elif settings is not None:
            unused = f"Sliding Tile Settings do nothing with backend {backend}. Choose sliding_tile, or unlink them."
            if strict:
                raise ValueError(unused)
            notices.append(unused)
            settings = None
        dense = None if backend in (AUTO, SLIDING_TILE) else BACKENDS[backend]
        if dense is not None and (lack := dense.unavailable(model.load_device)) is not None:
            if strict:
                raise BackendError(f"{backend} cannot run on this machine. {lack} Or turn strict off to use auto.")
            notices.append(f"{backend} cannot run on this machine, so auto ran instead. {lack}")
            dense = None
        return (Patch(backend, dense, settings, strict, tuple(notices), unique_id).install(model),)
