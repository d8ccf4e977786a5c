"""The raylight node in a real server, with Ray and raylight simulated."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

import comfy_server
from attention_backends import NODE_CLASS_MAPPINGS
from attention_backends.backends import BackendError
from test_server import reports_sent_for


@pytest.fixture(scope="module")
def server(comfyui, tmp_path_factory):
    pytest.importorskip("comfy.ldm.minimax")  # the model that the simulated workers patch
    base = tmp_path_factory.mktemp("raylight")
    (base / "custom_nodes").mkdir()
    (base / "custom_nodes" / "simulated_raylight").symlink_to(Path(__file__).parent / "simulated_raylight", True)
    with comfy_server.serving(comfyui, sys.executable, base) as running:
        yield running


def prompt(family="minimax_h3", backend="sliding_tile", ring_degree=1, **sampler):
    graph = comfy_server.sampling_prompt(family, backend=backend, settings={} if backend != "auto" else None, **sampler)
    graph["workers"] = {"class_type": "SimulatedWorkers", "inputs": {"model": ["tiny", 0], "ring_degree": ring_degree}}
    graph["patch"]["class_type"] = "RaylightAttentionBackend"
    graph["patch"]["inputs"]["ray_actors"] = ["workers", 0]
    del graph["patch"]["inputs"]["model"]
    graph["sampler"]["class_type"] = "SimulatedSampler"
    graph["save"] = {"class_type": "PreviewAny", "inputs": {"source": ["sampler", 0]}}
    return graph


def test_the_report_comes_back_to_the_node_also_when_it_is_cached(server):
    for seed in (1, 2):
        (report,) = reports_sent_for(server, prompt(seed=seed))
        assert (report["node"], report["notices"]) == ("patch", [])
        assert "4 calls: sliding tiles" in report["text"]
        assert report["prompt"] in server.request("/history")
    assert reports_sent_for(server, prompt(seed=2)) == []


def test_another_choice_replaces_the_patch_that_the_workers_kept(server):
    reports_sent_for(server, prompt())
    (report,) = reports_sent_for(server, prompt(backend="auto"))
    assert report["text"].startswith("Attention Backend: auto, 4 calls\n4 calls: raylight's own kernel")


def test_a_model_that_misses_the_hook_gets_a_notice(server):
    (report,) = reports_sent_for(server, prompt("wan_t2v"))
    assert "raylight does not pass this model's attention" in report["notices"][0]


def test_a_failed_runs_report_does_not_reach_the_next_prompt(server):
    failing = prompt()
    failing["settings"]["inputs"] |= {"windows": "0: 1,1,1; 1: 1,1,1", "tile": "1,1,1"}
    failing["tiny"]["inputs"]["size"] = "17,64,64"
    assert server.run(failing)["status"]["status_str"] == "error"
    assert "stopped early" in server.log()
    assert len(reports_sent_for(server, prompt(seed=3))) == 1


def test_ring_attention_is_refused_with_the_reason(server):
    assert "Set ring_degree to 1" in str(server.run(prompt(ring_degree=2))["status"])


def test_the_node_says_whether_raylight_is_absent_or_too_old(monkeypatch):
    node = NODE_CLASS_MAPPINGS["RaylightAttentionBackend"]()
    with pytest.raises(BackendError, match="Install raylight"):
        node.patch({})
    for name in ("raylight", "raylight.distributed_modules"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].__path__ = []
    with pytest.raises(BackendError, match=r"inner_attention is missing.*Update raylight"):
        node.patch({})
