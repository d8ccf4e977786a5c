"""Features of releases later than the ComfyUI under test. Each is a stand-in, written from that source."""

import contextlib
import types

import pytest

from attention_backends.nodes.routing import hook
from attention_backends.nodes.sliding_tile import tile_run
from patching import Spy, assert_same, build, patch, sliding, twin, with_override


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
        function = getattr(tile_run, name)
        monkeypatch.setattr(tile_run, name, lambda *args: seen.append(len(paused)) or function(*args))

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


def test_a_node_that_takes_the_sparse_steps_inside_the_blocks_is_warned_of(reports):
    """On MiniMax H3, core's sparse node replaces each block's attention, and leaves the hook only its dense steps."""
    tiny = build("minimax_h3")

    def bypass_the_hook(args, extra):
        options = dict(args["transformer_options"])
        if options["sigmas"][0] < 1:
            del options[hook.SLOT]
        return extra["original_block"](args | {"transformer_options": options})

    model = sliding(tiny, start_percent=0.2)
    for block in range(2):
        model.set_model_patch_replace(bypass_the_hook, "dit", "double_block", block)
    assert_same(tiny.sample(model), tiny.sample())
    assert "another node took the video self-attention" in reports[0]["notices"][0]


def test_a_checkpoints_own_kernel_is_not_displaced_in_silence(reports):
    tiny = build("wan_t2v")
    first, second = (block.self_attn for block in tiny.model.model.diffusion_model.blocks)
    first.comfy_attention = types.SimpleNamespace(method=None)
    tiny.sample(patch(tiny.model))
    second.comfy_attention = types.SimpleNamespace(method="comfy_kitchen_int8")
    tiny.sample(patch(tiny.model))
    assert reports[0]["notices"] == []
    assert "its own attention kernel (comfy_kitchen_int8)" in reports[1]["notices"][0]
