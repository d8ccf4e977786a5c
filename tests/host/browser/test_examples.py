"""The example workflows, the saved ones and the help pages, in the editor."""

import pytest
from playwright.sync_api import expect

from attention_backends import NODE_DISPLAY_NAME_MAPPINGS
from editor import Editor
from saved_workflows import EXAMPLES, RELEASES, add_saved_strategy, nodes_of, read, saved

SAMPLERS = ("KSampler", "KSamplerAdvanced")
TINY_MODELS = {
    "Flux": {"family": "flux", "size": "12,16"},
    "HunyuanVideo": {"family": "hunyuan", "size": "7,18,52", "heads": 24},
    "Wan": {"family": "wan_t2v", "size": "5,14,18"},
}
LOGGED = {
    "Flux": ["Attention Backend: auto, 8 calls", "Attention Benchmark: 48 tokens"],
    "HunyuanVideo": ["Windows (typed) of layer", "text_length 256"],
    "Wan": ["Windows (auto) of layer"],
}


@pytest.fixture(scope="module")
def window(browser, server):
    """Empty files stand for the models, so that the editor misses none and the server accepts their names."""
    for path in EXAMPLES.values():
        for model in (model for node in read(path)["nodes"] for model in node["properties"].get("models", [])):
            folder = server.base / "models" / model["directory"]
            folder.mkdir(parents=True, exist_ok=True)
            (folder / model["name"]).touch()
    add_saved_strategy(server)
    return Editor(browser, server)


def with_tiny_model(prompt, tiny):
    """The same graph from the loaders to the samplers, with random weights and four steps."""
    stand_ins = {"UNETLoader": 0, "CLIPTextEncode": 1, "EmptyHunyuanLatentVideo": 3, "EmptySD3LatentImage": 3}
    for node in prompt.values():
        for name, value in node["inputs"].items():
            if isinstance(value, list) and (kind := prompt[value[0]]["class_type"]) in stand_ins:
                node["inputs"][name] = ["tiny", stand_ins[kind]]
    for settings in nodes_of(prompt, "SlidingTileSettings").values():
        settings["min_tokens"] = 0
    for sampler in nodes_of(prompt, *SAMPLERS).values():
        sampler.update({name: sampler[name] // 5 for name in sampler if "step" in name})
    (decode,) = nodes_of(prompt, "VAEDecode", "VAEDecodeTiled").values()
    for key in nodes_of(prompt, "SaveVideo", "SaveImage"):
        prompt[key] = {"class_type": "SaveLatent", "inputs": {"samples": decode["samples"], "filename_prefix": "x"}}
    return prompt | {"tiny": {"class_type": "TinyModel", "inputs": tiny}}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_loads_is_accepted_and_samples_a_tiny_model(editor, server, name):
    example = read(EXAMPLES[name])
    editor.load(example)
    workflow, prompt = editor.export()
    assert sorted(workflow["links"]) == sorted(example["links"])
    assert len(prompt) == sum(node["type"] != "MarkdownNote" for node in example["nodes"])
    kinds = {node["class_type"] for node in prompt.values()}
    packs = {server.request(f"/object_info/{kind}")[kind]["python_module"] for kind in kinds}
    assert {pack for pack in packs if pack.startswith("custom_nodes")} == {"custom_nodes.attention-backends"}
    for sampler in nodes_of(prompt, *SAMPLERS).values():
        assert prompt[sampler["model"][0]]["class_type"] == "AttentionBackendPatch"

    accepted = server.request("/prompt", {"prompt": prompt, "client_id": "tests"})
    assert accepted["node_errors"] == {}
    server.wait(accepted["prompt_id"])  # it ends at the first empty file

    start = len(server.log())
    status = server.run(with_tiny_model(prompt, TINY_MODELS[name]))["status"]
    assert status["status_str"] == "success", status
    log = server.log()[start:]
    assert [fact for fact in LOGGED[name] if fact not in log] == []
    assert "Warning: " not in log


@pytest.mark.parametrize("release", RELEASES)
def test_a_saved_workflow_gives_the_prompt_that_it_gave_then(editor, release):
    editor.load(saved(release, "editor"))
    prompt = editor.export()[1]
    for key, node in saved(release, "api").items():
        assert prompt[key]["class_type"] == node["class_type"]
        assert node["inputs"].items() <= prompt[key]["inputs"].items()


def test_every_node_opens_its_help_page(editor):
    editor.look_at(-300, -200)
    for kind, title in NODE_DISPLAY_NAME_MAPPINGS.items():
        node = editor.add(kind, [0, 0])
        editor.on(node, "app.canvas.selectNode(node)")
        editor.page.get_by_role("button", name="Node Info").click()
        expect(editor.page.get_by_role("heading", name=title, level=1)).to_be_visible()
        editor.on(node, "app.graph.remove(node)")
    # The editor asks for a translation first, and then for the page that serves every language.
    editor.errors = [error for error in editor.errors if not error.endswith("/en.md")]
