"""Nodes that stand in for downloaded weights and text encoders in a test server."""

import sys
from pathlib import Path

HOST_TESTS = Path(__file__).resolve().parents[1]
sys.path += [str(HOST_TESTS), str(HOST_TESTS.parent), str(HOST_TESTS.parents[1] / "scripts")]

import tiny_models  # noqa: E402


class TinyModel:
    RETURN_TYPES = ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT")
    RETURN_NAMES = ("model", "positive", "negative", "latent")
    FUNCTION = "build"
    CATEGORY = "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": (list(tiny_models.ALL),), "size": ("STRING", {"default": "5,14,18"})}}

    def build(self, family, size):
        tiny = tiny_models.ALL[family](tuple(map(int, size.split(","))))
        return tiny.model, tiny.positive, tiny.negative, {"samples": tiny.latent}


NODE_CLASS_MAPPINGS = {"TinyModel": TinyModel}
