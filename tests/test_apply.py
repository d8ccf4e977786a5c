"""`apply` on bare modules, with wrong arguments, and beside threads, interrupts, offloading and torch.compile."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import reference
import tiny_pipelines
from attention_backends import NODE_CLASS_MAPPINGS
from attention_backends.backends import BackendError, adaptive_attention, apply
from attention_backends.backends.sparse_methods import SPARSE_RUNS
from attention_backends.nodes.methods import METHODS
from tiny_pipelines import MIN_TOKENS, Tiny, build

pytestmark = pytest.mark.filterwarnings("error:Attention Backend")

ADAPTIVE = {"density": 0.4, "min_tokens": MIN_TOKENS}


class Attention(torch.nn.Module):
    def forward(self, x, timestep=None, **options):
        return scaled_dot_product_attention(x, x, x, **options)


def tokens(seed=0):
    return torch.randn(1, 2, 768, 16, generator=torch.Generator().manual_seed(seed))


def sparse_sample(tiny, **inputs):
    with apply(tiny.pipeline, "adaptive_sparse", strict=True, **ADAPTIVE) as patch:
        return tiny.sample(**inputs), patch.report()


@pytest.fixture(scope="module")
def expected():
    """The tiny Wan's stock output, its sparse one, and that one's report."""
    tiny = build(tiny_pipelines.wan)
    return tiny.sample(), *sparse_sample(tiny)


@pytest.fixture
def tiny():
    return build(tiny_pipelines.wan)


def test_every_call_of_a_bare_module_is_a_sparse_step():
    module = Attention()
    with apply(module, "adaptive_sparse", **ADAPTIVE, max_error=0) as patch:
        outputs = [module(tokens(seed)) for seed in (0, 1, 1)]
    assert outputs[0].equal(adaptive_attention(*[tokens()] * 3, density=0.4, seed=1))
    assert outputs[2].equal(outputs[1])  # the same latent again is another prompt of that step
    assert "3 calls: adaptive sparse" in patch.report()
    assert "Sparse steps: 2 of 2" in patch.report()


def test_a_bare_module_starts_afresh_when_its_first_timestep_returns():
    module = Attention()
    with apply(module, "adaptive_sparse", **ADAPTIVE, max_error=0) as patch:
        outputs = [module(tokens(), timestep) for timestep in (900, 500, 900, 500)]
    assert [output.equal(outputs[0]) for output in outputs] == [True, False, True, False]
    assert "Sparse steps: 2 of 2" in patch.report()


def test_a_bare_modules_timestep_may_have_another_name():
    class Native(torch.nn.Module):
        def forward(self, x, t):
            return scaled_dot_product_attention(x, x, x)

    module = Native()
    with apply(module, "adaptive_sparse", **ADAPTIVE, max_error=0):
        runs = [[module(tokens(t), t) for t in (900, 500)] for _ in range(2)]
    assert all(map(torch.equal, *runs))


class Block(torch.nn.Module):
    def forward(self, x):
        return x + scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize("kind", [Block, Attention])
def test_a_bare_modules_layers_are_found_whatever_they_are_called(kind):
    module = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Sequential(kind(), kind(), kind()))
    with apply(module, "adaptive_sparse", **ADAPTIVE, dense_layers="0, 2") as patch:
        module(tokens())
    assert "2 calls: PyTorch SDPA - in dense_layers" in patch.report()
    assert "(layer 1)" in patch.report()


def test_a_copy_of_a_patched_denoiser_is_not_patched(tiny, expected):
    with apply(tiny.pipeline, "adaptive_sparse", **ADAPTIVE) as patch:
        tiny.pipeline.transformer = copy.deepcopy(tiny.pipeline.transformer)
        assert tiny.sample().equal(expected[0])
    assert "has not been called" in patch.report()
    assert tiny.sample().equal(expected[0])


def test_nothing_is_read_from_the_device_while_a_graph_is_captured(monkeypatch):
    def wait(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    module, inputs = Attention(), (tokens(), torch.tensor([500]))
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        capture.setattr(torch.Tensor, "__float__", wait)
        with apply(module, "adaptive_sparse", **ADAPTIVE), pytest.warns(match="Turn CUDA graphs off"):
            output = module(*inputs)
        with apply(module, "adaptive_sparse", strict=True), pytest.raises(BackendError, match="Turn CUDA graphs off"):
            module(*inputs)
    torch.testing.assert_close(output, module(*inputs))


@pytest.mark.gpu
def test_a_cuda_graph_records_a_patched_module():
    module, x, timestep = Attention(), tokens().cuda().half(), torch.tensor([500], device="cuda")
    with apply(module):
        module(x, timestep)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = module(x, timestep)
    x.copy_(tokens(1))
    graph.replay()
    torch.testing.assert_close(output, module(x))


def test_a_bare_module_says_that_it_has_no_schedule():
    module = Attention()
    with apply(module, "adaptive_sparse", **ADAPTIVE, by_step="1: dense"), pytest.warns(match="by_step did nothing"):
        assert not module(tokens()).equal(Attention()(tokens()))


def test_a_denoiser_called_outside_its_pipelines_run_is_dense_and_says_so(tiny):
    inputs = torch.randn(1, 4, 4, 24, 32), torch.tensor([500]), tiny.inputs["prompt_embeds"]
    with torch.no_grad():
        stock = tiny.pipeline.transformer(*inputs).sample
        with apply(tiny.pipeline, "adaptive_sparse", **ADAPTIVE), pytest.warns(match="pass the denoiser"):
            assert tiny.pipeline.transformer(*inputs).sample.equal(stock)


@pytest.mark.parametrize(
    ("x", "options", "reason"),
    [
        (tokens(), {"is_causal": True}, "it is causal"),
        (tokens(), {"attn_mask": torch.ones(768, 768, dtype=torch.bool).tril()}, "needs a key mask"),
        (tokens(), {"dropout_p": 0.5}, "it has dropout"),
        (tokens()[0], {}, "tensors are not"),
        (tokens().requires_grad_(), {}, "needs gradients"),
    ],
)
def test_a_call_that_cannot_be_sparse_is_exact_and_the_report_says_why(x, options, reason):
    module = Attention()
    torch.manual_seed(0)
    stock = module(x, **options)
    with apply(module, "adaptive_sparse", **ADAPTIVE) as patch, pytest.warns(match=reason):
        torch.manual_seed(0)
        output = module(x, **options)
    torch.testing.assert_close(output, stock)
    assert output.requires_grad == x.requires_grad
    assert reason in patch.report()


def test_a_warning_of_no_effect_leaves_the_report_once_a_call_was_sparse():
    module = Attention()
    with apply(module, "adaptive_sparse", **ADAPTIVE) as patch:
        with pytest.warns(match="No call was sparse"):
            module(tokens()[:, :, :100])
        module(tokens())
    assert "No call was sparse" not in patch.report()


def test_training_behind_a_frozen_layer_gets_the_stock_gradients(tiny):
    denoiser = tiny.pipeline.transformer.requires_grad_(False)
    weight = next(denoiser.blocks[0].ffn.parameters()).requires_grad_()
    inputs = torch.randn(1, 4, 4, 24, 32), torch.tensor([500]), tiny.inputs["prompt_embeds"]
    denoiser.enable_gradient_checkpointing()
    (stock,) = torch.autograd.grad(denoiser(*inputs).sample.sum(), weight)
    with apply(denoiser, "adaptive_sparse", **ADAPTIVE), pytest.warns(match="needs gradients"):
        assert torch.autograd.grad(denoiser(*inputs).sample.sum(), weight)[0].equal(stock)


@pytest.mark.parametrize("backend", ["auto", *SPARSE_RUNS])
def test_a_removed_patch_keeps_its_report_and_not_the_model(backend):
    tiny = build(tiny_pipelines.wan)
    with apply(tiny.pipeline, backend, **{} if backend == "auto" else ADAPTIVE) as patch:
        tiny.sample(num_inference_steps=2)
    denoiser = weakref.ref(tiny.pipeline.transformer)
    del tiny
    gc.collect()
    assert denoiser() is None
    assert "16 calls" in patch.report()


def test_strict_raises_for_such_a_call_and_leaves_no_mode_behind():
    module = Attention()
    with apply(module, "pytorch", strict=True) as patch:
        with pytest.raises(BackendError, match="it has dropout"):
            module(tokens(), dropout_p=0.5)
        assert not torch.overrides.has_torch_function((tokens(),))
    assert "stopped early" in patch.report()


def test_autocast_gives_the_dtype_that_sdpa_would():
    module = Attention()
    with apply(module, "adaptive_sparse", **ADAPTIVE), torch.autocast("cpu", torch.bfloat16):
        assert module(tokens()).dtype == torch.bfloat16


def test_attention_that_the_patch_never_saw_gets_a_warning(tiny):
    module = torch.nn.Linear(16, 16)
    with apply(module) as patch:
        assert "has not been called" in patch.report()
        with pytest.warns(match="attention of Linear never reached the patch"):
            module(tokens())
    assert "Warning: The attention of Linear" in patch.report()
    for block in tiny.pipeline.transformer.blocks:  # cross-attention alone is left to see
        block.attn1.set_processor(lambda attention, x, *args, **kwargs: x)
    with apply(tiny.pipeline), pytest.warns(match="attention of transformer never reached the patch"):
        tiny.sample()


@pytest.mark.parametrize(
    ("backend", "settings", "message"),
    [
        ("fastest", {}, "Use one of auto, sliding_tile"),
        ("auto", {"density": 0.5}, "auto has no setting density"),
        ("adaptive_sparse", {"windows": "3,3,3"}, "Its settings are density"),
        ("adaptive_sparse", {"density": 2}, "not a share"),
        ("adaptive_sparse", {"density": "0.2"}, "density is a str. Pass a number"),
        ("adaptive_sparse", {"eight_bit": "off"}, "eight_bit is a str. Pass True or False"),
        ("adaptive_sparse", {"dense_layers": [0]}, "dense_layers is a list. Pass text"),
        ("adaptive_sparse", {"dense_layers": "2"}, "has 2 layers"),
        ("sliding_tile", {"far_tiles": "keep"}, "'summarize' or 'drop'"),
        ("sliding_tile", {"strategy": "wan.json"}, "load_strategy"),
        ("sliding_tile", {"windows": "0-4: 3,3,3"}, "no head 4"),
    ],
)
def test_wrong_arguments_are_refused_and_change_nothing(backend, settings, message, tiny):
    with pytest.raises(ValueError, match=message):
        apply(tiny.pipeline, backend, **settings)
    assert not tiny.pipeline.transformer._forward_pre_hooks


def test_wrong_targets_are_refused(tiny):
    with pytest.raises(ValueError, match="target is a str"):
        apply("wan")
    with apply(tiny.pipeline) as patch, pytest.raises(ValueError, match="patched already"):
        apply(tiny.pipeline.transformer)
    patch.remove()
    tiny.pipeline.register_modules(transformer=None)
    with pytest.raises(ValueError, match="has no transformer or unet"):
        apply(tiny.pipeline)


@pytest.mark.parametrize("name", METHODS)
def test_the_keywords_are_the_inputs_of_the_settings_node(name):
    inputs = NODE_CLASS_MAPPINGS[METHODS[name].settings_node.__name__].INPUT_TYPES()
    assert set(SPARSE_RUNS[name].settings_type.input_names()) == {*inputs["required"], *inputs["optional"]}


def test_threads_that_share_a_denoiser_each_follow_their_own_scheduler(tiny, expected):
    alone = {4: expected[1:], 3: sparse_sample(tiny, num_inference_steps=3)}
    in_the_model = threading.Barrier(3, timeout=60)
    waited = threading.local()

    def meet(*_):
        if not hasattr(waited, "once"):
            waited.once = in_the_model.wait()

    def request(steps):
        scheduler = type(tiny.pipeline.scheduler).from_config(tiny.pipeline.scheduler.config)
        own = Tiny(diffusers.WanPipeline(**tiny.pipeline.components | {"scheduler": scheduler}), tiny.inputs)
        return own.sample(num_inference_steps=steps), patch.report()

    tiny.pipeline.transformer.blocks[1].attn1.register_forward_pre_hook(meet)
    with apply(tiny.pipeline, "adaptive_sparse", **ADAPTIVE) as patch, ThreadPoolExecutor(2) as pool:
        requests = {steps: pool.submit(request, steps) for steps in alone}
        in_the_model.wait()
        assert not torch.overrides.has_torch_function((tokens(),))
        for steps, (latent, report) in alone.items():
            assert requests[steps].result()[0].equal(latent)
            assert requests[steps].result()[1] == report


def test_an_interrupt_passes_through_and_the_next_run_is_as_ever(tiny, expected):
    def interrupt(*_):
        raise KeyboardInterrupt

    stock = Attention()(tokens())
    with apply(tiny.pipeline, "adaptive_sparse", **ADAPTIVE, by_step="1: sparse") as patch:
        whole = tiny.sample()
        with tiny.pipeline.transformer.blocks[1].attn1.register_forward_pre_hook(interrupt):
            for _ in range(2):
                with pytest.raises(KeyboardInterrupt):
                    tiny.sample()
                assert Attention()(tokens()).equal(stock)
        assert "2 calls, stopped early" in patch.report()
        assert tiny.sample().equal(whole)
    assert not torch.overrides.has_torch_function((tokens(),))
    assert tiny.sample().equal(expected[0])


OFFLOADS = {
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "sequential": lambda pipeline, device: accelerate.cpu_offload(pipeline.transformer, device),  # as pipelines do
    "group": lambda pipeline, device: pipeline.transformer.enable_group_offload(device, num_blocks_per_group=1),
}


@pytest.mark.parametrize("patched_first", [True, False])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading_before_or_after_the_patch(offload, patched_first, tiny, device):
    """Without a GPU, the hooks are the real ones and move nothing."""
    tiny.inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in tiny.inputs.items()}
    tiny.inputs["num_inference_steps"] = 2
    resident = Tiny(build(tiny_pipelines.wan).pipeline.to(device), tiny.inputs)
    if not patched_first:
        OFFLOADS[offload](tiny.pipeline, device)
    with apply(tiny.pipeline, "adaptive_sparse", strict=True, **ADAPTIVE):
        if patched_first:
            OFFLOADS[offload](tiny.pipeline, device)
        tiny.sample()  # after a run, the pipeline sets its hooks anew
        assert tiny.sample().equal(sparse_sample(resident)[0])
    assert tiny.sample().equal(resident.sample())


def compile_wrapper(pipeline, **options):
    pipeline.transformer = torch.compile(pipeline.transformer, **options)


COMPILATIONS = {
    "wrapper": compile_wrapper,
    "in place": lambda pipeline, **options: pipeline.transformer.compile(**options),
    "blocks": lambda pipeline, **options: pipeline.transformer.compile_repeated_blocks(fullgraph=True, **options),
}


@pytest.mark.parametrize("patched_first", [True, False])
@pytest.mark.parametrize("compilation", COMPILATIONS)
def test_torch_compile_before_or_after_the_patch(compilation, patched_first, tiny, expected):
    stock, sparse, report = expected
    graphs = []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if not patched_first:
        COMPILATIONS[compilation](tiny.pipeline, backend=backend)
        tiny.sample()
    with apply(tiny.pipeline, "adaptive_sparse", **ADAPTIVE) as patch:
        if patched_first:
            COMPILATIONS[compilation](tiny.pipeline, backend=backend)
        assert tiny.sample().equal(sparse)
        assert patch.report() == report
        assert any("attention_backends.attend" in graph.code for graph in graphs)
        graphs.clear()
        tiny.sample(num_inference_steps=5)
        assert not graphs
    assert reference.relative_error(tiny.sample(), stock) < 1e-6
    assert sparse_sample(tiny)[0].equal(sparse)


def test_fullgraph_on_the_whole_denoiser_fails_with_the_remedy(tiny):
    torch.compiler.reset()
    with apply(tiny.pipeline, "adaptive_sparse", **ADAPTIVE):
        compile_wrapper(tiny.pipeline, backend="eager", fullgraph=True)
        with pytest.raises(Exception, match="Turn fullgraph off"):
            tiny.sample()
    assert not torch.overrides.has_torch_function((tokens(),))
