"""The kernels under ComfyUI's sampler, in the dtypes that users run."""

import gc

import pytest
import torch

from patching import build, patch, sliding, twin
from reference import relative_error

pytestmark = pytest.mark.gpu

SIZE, TILE = (7, 38, 42), (2, 4, 8)  # 7x19x21 tokens: short tiles on every axis
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 1.2e-2}  # through a whole model


def assert_a_kernel_ran(report):
    assert report["notices"] == []
    assert "calls: sliding tiles" in report["text"]
    assert "plain PyTorch" not in report["text"]


@pytest.mark.parametrize("far_tiles", ["drop", "summarize"])
@pytest.mark.parametrize(("name", "dtype"), [("wan_t2v", torch.float16), ("hunyuan_padded", torch.bfloat16)], ids=str)
def test_a_sparse_run_equals_its_dense_mask_twin(name, dtype, far_tiles, reports):
    tiny = build(name, size=SIZE, dtype=dtype)
    want = tiny.sample(twin(tiny, tile=TILE, summarize=far_tiles == "summarize"))
    error = relative_error(tiny.sample(sliding(tiny, tile=str(TILE), far_tiles=far_tiles)), want)
    assert error < TOLERANCE[dtype]
    assert error < relative_error(tiny.sample(), want) / 2
    assert_a_kernel_ran(reports[0])


@pytest.mark.parametrize("name", ["wan_t2v", "hunyuan_padded"])
def test_dense_backends_give_the_unpatched_latent(name, reports):
    tiny = build(name, size=SIZE, dtype=torch.bfloat16)
    stock = tiny.sample()
    for backend in ("auto", "flash", "triton_amd" if torch.version.hip else "triton_nvidia", "pytorch"):
        assert relative_error(tiny.sample(patch(tiny.model, backend)), stock) < TOLERANCE[torch.bfloat16]
        assert "cannot run on this machine" not in reports[-1]["text"]


def allocated():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # PyTorch's own, made on first use
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["kernels", "plain PyTorch"])
def test_nothing_stays_allocated_after_a_run_or_an_interrupt(dtype):
    import comfy.model_management as management

    def interrupt(*_):
        raise management.InterruptProcessingException

    tiny = build("hunyuan_padded", size=SIZE, dtype=dtype)
    model = sliding(tiny, windows="auto", tile="auto", far_tiles="summarize", start_percent=0.2, text_length=9)
    tiny.sample()
    before = allocated()
    first = tiny.sample(model, steps=3)
    assert allocated() == before
    with pytest.raises(management.InterruptProcessingException):
        tiny.sample(sliding(tiny), callback=interrupt)
    assert allocated() == before
    assert torch.equal(tiny.sample(model, steps=3), first)


def test_inductor_around_our_kernels(reports):
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    tiny = build("wan_t2v", size=SIZE, dtype=torch.float16, num_layers=1)
    model = sliding(tiny, tile=str(TILE), start_percent=0.3)
    try:
        got = tiny.sample(TorchCompileModel.execute(model, "inductor").args[0], steps=3)
    finally:
        torch.compiler.reset()
    assert_a_kernel_ran(reports[0])
    assert relative_error(got, tiny.sample(model, steps=3)) < TOLERANCE[torch.float16]
    assert relative_error(got, tiny.sample(steps=3)) > 2 * TOLERANCE[torch.float16]
