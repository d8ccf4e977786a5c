"""Living with LoRA, context windows, torch.compile, threads, interrupts and newer hosts."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny_models
from attention_backends.nodes import hook, sparse_route
from patching import (
    Spy,
    assert_differs,
    assert_same,
    build,
    head_windows,
    patch,
    sliding,
    twin,
    twin_override,
    with_override,
)


def with_lora(model):
    import comfy.sd

    key = "diffusion_model.blocks.0.self_attn.v"
    lora = {f"{key}.lora_up.weight": (256, 4), f"{key}.lora_down.weight": (4, 256)}
    lora = {name: 0.1 * tiny_models.randn(name, *shape) for name, shape in lora.items()}
    return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]


def test_lora_before_or_after():
    tiny = build("wan_t2v")
    want = tiny.sample(twin(tiny, with_lora(tiny.model)))
    assert_same(tiny.sample(sliding(tiny, with_lora(tiny.model))), want)
    assert_same(tiny.sample(with_lora(sliding(tiny))), want)
    assert_differs(tiny.sample(sliding(tiny)), want)


def test_an_interrupted_run_leaves_nothing_behind(reports):
    import comfy.model_management as management

    tiny = build("wan_t2v")
    stock, options = tiny.sample(), copy.deepcopy(tiny.model.model_options)
    model = sliding(tiny, windows="auto")
    sparse = tiny.sample(model, steps=3)

    def interrupt(*_):
        management.interrupt_current_processing()
        management.throw_exception_if_processing_interrupted()

    with pytest.raises(management.InterruptProcessingException):
        tiny.sample(model, steps=3, callback=interrupt)
    assert "stopped early" in reports[-1]["text"]
    assert torch.equal(tiny.sample(), stock)
    assert tiny.model.model_options == options
    assert torch.equal(tiny.sample(model, steps=3), sparse)


def test_running_out_of_memory_is_left_to_the_host(monkeypatch):
    def exhausted(call):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(sparse_route.executors, "choose", exhausted)
    tiny = build("wan_t2v")
    with pytest.raises(torch.OutOfMemoryError):
        tiny.sample(sliding(tiny, strict=False))


def test_context_windows_each_get_their_own_grid(reports):
    import comfy.context_windows as windows

    tiny = build("wan_t2v", size=(11, 14, 18))
    model = tiny.model.clone()
    model.model_options["context_handler"] = windows.IndexListContextHandler(
        windows.get_matching_context_schedule("batched"), windows.get_matching_fuse_method("flat"), 7, dim=2
    )
    grids = set()

    def by_length(func, q, *args, **keywords):
        window = tiny_models.Tiny(None, None, None, None, grid=(q.shape[1] // 63, 7, 9))
        grids.add(window.grid)
        return twin_override(window)(func, q, *args, **keywords)

    assert_same(tiny.sample(sliding(tiny, model)), tiny.sample(with_override(model, by_length)))
    assert len(grids) == 2
    assert reports[0]["text"].count("Grid: ") == 2


@contextlib.contextmanager
def in_lockstep(tiny):
    """Two threads enter every block together."""
    barrier = threading.Barrier(2, timeout=60)

    def meet(*_):
        barrier.wait()

    handles = [block.register_forward_pre_hook(meet) for block in tiny.model.model.diffusion_model.blocks]
    yield
    for handle in handles:
        handle.remove()


@pytest.mark.parametrize("name", ["wan_t2v", "cogvideox"])
def test_two_threads_with_different_grids_through_one_patched_model(name):
    """As in MultiGPU CFG Split: one run, one set of options, and a thread for each model call."""
    tinies = [build(name), build(name, size=(4, 16, 10))]
    tiny, results = tinies[0], {}

    def split_over_threads(apply_model, given):
        def apply(each):
            x = tiny_models.randn("x", 2, *each.latent.shape[1:]).to(given["input"])
            options = dict(given["c"]["transformer_options"])
            with torch.inference_mode():
                return apply_model(x, given["timestep"], **given["c"] | {"transformer_options": options})

        with ThreadPoolExecutor(len(running)) as pool:
            results.update(zip((each.grid for each in running), pool.map(apply, running), strict=True))
        return given["input"]

    def run(model):
        model.set_model_unet_function_wrapper(split_over_threads)
        tiny.sample(model, steps=1)

    running = tinies
    with in_lockstep(tiny):
        run(sliding(tiny, dense_layers="0"))
    together = dict(results)
    for each in tinies:
        running = [each]
        run(twin(each, tiny.model, windows_at=lambda call, _: head_windows(tiny) if call else None))
        assert_same(together[each.grid], results[each.grid])


def test_the_hosts_multi_gpu_dispatch_on_two_simulated_devices(monkeypatch, reports):
    """Its own scheduler and thread pool, with `cpu` and `cpu:0` standing in for two cards."""
    multigpu = pytest.importorskip("comfy.multigpu")
    tiny = build("wan_t2v")
    if tiny.model.load_device.type != "cpu":
        pytest.skip("the simulation needs the CPU")
    monkeypatch.setattr("comfy.model_management.set_torch_device", lambda device: None)
    devices = [torch.device("cpu"), torch.device("cpu", 0)]
    model = sliding(tiny, windows="auto")
    want = tiny.sample(model)
    pool = multigpu.MultiGPUThreadPool(devices)

    def split(sample, guider, sigmas, extra_args, *args):
        extra_args["model_options"] |= {"multigpu_clones": dict.fromkeys(devices, model), "multigpu_thread_pool": pool}
        return sample(guider, sigmas, extra_args, *args)

    model.add_wrapper("sampler_sample", split)
    try:
        with in_lockstep(tiny):
            assert_same(tiny.sample(model), want)
    finally:
        pool.shutdown()
    assert "8 calls: sliding tiles" in reports[1]["text"]


@pytest.fixture
def compiled():
    """TorchCompileModel itself, with a backend that keeps the graphs and needs no C++ compiler."""
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    def keep(graph, inputs, **_):
        compile_model.graphs.append(graph)
        return graph.forward

    def compile_model(model):
        return TorchCompileModel.execute(model, keep).args[0]

    compile_model.graphs = []
    torch.compiler.reset()
    yield compile_model
    torch.compiler.reset()


@pytest.mark.parametrize("compile_comes_first", [True, False])
def test_compile_matches_eager_and_does_not_recompile(compile_comes_first, compiled):
    tiny, other = build("wan_t2v"), build("wan_t2v", size=(4, 12, 16))
    options, base = {"start_percent": 0.3, "dense_layers": "0"}, with_lora(tiny.model)
    model = (
        sliding(tiny, compiled(base), **options) if compile_comes_first else compiled(sliding(tiny, base, **options))
    )
    tiny.sample(model, steps=1)
    after_one_step = len(compiled.graphs)
    assert after_one_step > 0
    assert_same(tiny.sample(model, steps=4), tiny.sample(sliding(tiny, base, **options), steps=4))
    assert len(compiled.graphs) == after_one_step
    assert_same(other.sample(model, steps=4), other.sample(sliding(tiny, base, **options), steps=4))
    after_both_sizes = len(compiled.graphs)
    tiny.sample(model, steps=4)
    other.sample(model, steps=4)
    assert len(compiled.graphs) == after_both_sizes


@pytest.mark.parametrize("name", ["wan_t2v", "hunyuan"])
def test_a_graph_compiled_without_the_patch_does_not_hide_it(name, compiled):
    tiny = build(name)
    model, stock = compiled(tiny.model), tiny.sample()
    assert_same(tiny.sample(model), stock)
    for options in ({"dense_layers": "1"}, {"windows": "1,1,1"}):
        assert_same(tiny.sample(sliding(tiny, model, **options)), tiny.sample(sliding(tiny, **options)))
    assert_same(tiny.sample(model), stock)


def test_our_work_stays_outside_recorded_allocations(monkeypatch):
    """Newer hosts have `pause_malloc_graph`; a stand-in shows where it is entered."""
    prefetch = pytest.importorskip("comfy.model_prefetch")
    paused, seen = [], []

    @contextlib.contextmanager
    def pause():
        paused.append(True)
        yield
        paused.pop()

    def watch(name):
        function = getattr(sparse_route, name)
        monkeypatch.setattr(sparse_route, name, lambda *args: seen.append(len(paused)) or function(*args))

    monkeypatch.setattr(prefetch, "pause_malloc_graph", pause, raising=False)
    watch("select_windows")
    watch("sampled_error")
    tiny, outside = build("wan_t2v"), []
    other = with_override(tiny.model, lambda func, *args, **given: outside.append(len(paused)) or func(*args, **given))
    tiny.sample(sliding(tiny, other, windows="auto"))
    assert set(seen) == {1}
    assert set(outside) == {0}


@pytest.mark.parametrize(("backend", "keeps_chunked"), [("sliding_tile", False), ("auto", True)])
def test_a_node_that_acts_like_cores_sparse_node(backend, keeps_chunked):
    """In newer hosts that node retakes the slot at every step, and fills a second one that is asked first."""
    tiny, spy = build("wan_t2v"), Spy()
    model = sliding(tiny) if backend == "sliding_tile" else patch(tiny.model)
    theirs = spy.on(model).model_options["transformer_options"][hook.SLOT]

    def retake(predict, x, sigma, model_options, seed):
        model_options["transformer_options"] |= {hook.SLOT: theirs, hook.CHUNKED_SLOT: object()}
        return predict(x, sigma, model_options, seed)

    model.add_wrapper("predict_noise", retake)
    assert_same(tiny.sample(model), tiny.sample(twin(tiny) if backend == "sliding_tile" else None))
    assert {hook.CHUNKED_SLOT in keywords["transformer_options"] for _, keywords in spy.calls} == {keeps_chunked}
