"""These tests run inside a real ComfyUI, named by COMFYUI_PATH, under its own interpreter."""

import logging
import os
import sys
from pathlib import Path

import pytest

import comfy_server
import tiny_models


@pytest.fixture(scope="session", autouse=True)
def comfyui():
    if "COMFYUI_PATH" not in os.environ:
        pytest.skip("needs ComfyUI")
    root = Path(os.environ["COMFYUI_PATH"])
    tiny_models.start_host(root)
    return root


@pytest.fixture(scope="session")
def server(comfyui, tmp_path_factory):
    with comfy_server.serving(comfyui, sys.executable, tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def reports():
    """Every report made in this process during the test, as the frontend would receive it."""
    received = []
    handler = logging.Handler()
    handler.emit = lambda record: received.append(record.report) if hasattr(record, "report") else None
    logger = logging.getLogger("attention_backends")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield received
    logger.removeHandler(handler)
