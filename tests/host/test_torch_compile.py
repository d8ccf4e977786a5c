"""TorchCompileModel, before or after our node: never silently wrong, and never silently ignored."""

import pytest
import torch

from patching import assert_same, build, sliding, twin, with_lora, with_override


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
    graphs_after_step = []
    got = tiny.sample(model, steps=4, callback=lambda *_: graphs_after_step.append(len(compiled.graphs)))
    assert_same(got, tiny.sample(sliding(tiny, base, **options), steps=4))
    assert 0 < graphs_after_step[0] == graphs_after_step[-1]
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


def test_a_graph_that_traced_another_override_does_not_hide_ours(compiled, reports):
    tiny = build("wan_t2v", num_layers=1)
    model = with_override(compiled(tiny.model), lambda func, *args, **keywords: func(*args, **keywords))
    tiny.sample(model)
    assert_same(tiny.sample(sliding(tiny, model)), tiny.sample(twin(tiny)))
    assert "2 calls: sliding tiles" in reports[0]["text"]


def test_a_model_that_never_calls_the_hook_is_not_compiled_again_on_every_run(compiled, monkeypatch, reports):
    import comfy.ldm.wan.model as wan

    attention = wan.optimized_attention
    monkeypatch.setattr(wan, "optimized_attention", lambda q, k, v, heads, **_: attention(q, k, v, heads))
    tiny = build("wan_t2v", num_layers=1)
    model = sliding(tiny, compiled(tiny.model))
    tiny.sample(model, steps=1)
    graphs = len(compiled.graphs)
    tiny.sample(model, steps=1)
    assert len(compiled.graphs) == graphs
    assert all("never called" in report["text"] and "compiled again" not in report["text"] for report in reports)
