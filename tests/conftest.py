import os

import pytest
import torch

import checkout

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")

checkout.load_pack()


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA or ROCm device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
