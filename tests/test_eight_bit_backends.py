"""`kitchen_int8` and `sage` beside simulated libraries: missing, broken, wrong, and with faults that we mend."""

import sys
from types import SimpleNamespace

import pytest
import torch

import reference
from attention_backends.backends import BackendError, attention
from attention_backends.backends.checks import make_call
from attention_backends.backends.dense import auto, sage
from attention_backends.backends.dense.table import BACKENDS
from dense_cases import Case
from simulated_eight_bit import kitchen, machine, sage_1, sage_2

CPU = torch.device("cpu")
LIBRARIES = [("kitchen_int8", "comfy_kitchen", "int8_attention"), ("sage", "sageattention", "sageattn")]


def test_only_these_two_are_approximate_and_auto_picks_neither():
    assert [name for name, backend in BACKENDS.items() if backend.tolerance] == ["kitchen_int8", "sage"]
    x = torch.empty(1, 40, 75_600, 128, dtype=torch.bfloat16, device="meta")
    with machine(kitchen() | sage_2()):
        assert auto.choose(make_call(x, x, x)).tolerance is None


@pytest.mark.parametrize(("name", "module", "function"), LIBRARIES)
def test_missing_and_broken_packages_are_told_apart(name, module, function):
    with machine({}):
        assert "which is not installed. " in BACKENDS[name].unavailable(CPU)
    with machine({module: SimpleNamespace()}):
        assert f"does not load beside torch {torch.__version__}" in BACKENDS[name].unavailable(CPU)


@pytest.mark.parametrize(("name", "module", "function"), LIBRARIES)
def test_a_kernel_that_is_wrong_or_does_not_launch_gets_no_call(name, module, function):
    def no_kernel(*_, **__):
        raise RuntimeError("no kernel image")

    for kernel, finding in ((no_kernel, "no kernel image"), (lambda q, *_, **__: q.clone(), "its result was wrong")):
        with machine(kitchen() | sage_1()):
            setattr(sys.modules[module], function, kernel)
            with pytest.raises(BackendError, match=f"failed its trial launch.*{finding}"):
                attention(*Case().arguments(CPU)[:3], backend=name)


def test_a_card_that_a_library_lacks_is_not_tried():
    with machine(kitchen(has_kernel=False) | sage_1(), capability=(7, 5)):
        assert "finds no kernel for this GPU" in BACKENDS["kitchen_int8"].unavailable(CPU)
        assert "this one has 7.5" in BACKENDS["sage"].unavailable(CPU)


@pytest.mark.parametrize(
    "case", [Case(dim=64, keys=20), Case(dim=64, keys=64, v_mean=3e4)], ids=["padded keys", "large values"]
)
def test_sage_1_is_wrong_by_itself_and_right_through_the_backend(case):
    q, k, v, _ = case.arguments(CPU)
    want = reference.attention(q, k, v)
    with machine(package := sage_1()):
        bare = package["sageattention"].sageattn(q, k.clone(), v, sm_scale=64**-0.5)
        assert not reference.relative_error(bare, want) < 0.3
        assert reference.relative_error(attention(q, k, v, backend="sage"), want) < 0.02


@pytest.mark.parametrize(
    ("package", "keys", "launches"), [(sage_1, 77, 2), (sage_1, 128, 1), (sage_1, 4300, 1), (sage_2, 77, 1)]
)
def test_sage_launches_again_only_where_its_padding_would_matter(package, keys, launches, monkeypatch):
    q, k, v, _ = Case(keys=keys).arguments(CPU)
    seen, launch = [], sage._launch
    with machine(package()):
        attention(q, k, v, backend="sage")  # the trials
        monkeypatch.setattr(sage, "_launch", lambda *arguments: seen.append(1) or launch(*arguments))
        attention(q, k, v, backend="sage")
    assert len(seen) == launches
