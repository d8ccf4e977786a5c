"""The npu backend's calls through the real torch_npu. Run by scripts/test_vendors.py, in its own environment.

The vendor's Python functions, schemas and shape functions judge each call, and the CPU model computes it.
This proves the form of the calls, not the numbers or the speed of a chip.
"""

import pytest
import torch
import torch_npu
from torch_npu.op_plugin.meta import _meta_registrations

import dense_cases
import simulated_ascend
from attention_backends.backends.dense import npu
from dense_cases import CASES, VARLEN_CASES

CPU = torch.device("cpu")


def on_meta(x):
    return x.to("meta") if isinstance(x, torch.Tensor) else x


def through_real_schema(chip, name):
    operator = getattr(torch.ops.npu, name).default

    def implementation(*arguments, **options):
        promised = operator(*map(on_meta, arguments), **{key: on_meta(value) for key, value in options.items()})
        result = getattr(chip, name)(*arguments, **options)
        ours, theirs = (x[0] if isinstance(x, tuple) else x for x in (result, promised))
        assert (type(result), ours.shape, ours.dtype) == (type(promised), theirs.shape, theirs.dtype)
        return result

    return implementation


@pytest.fixture(params=["910B", "310P"])
def chip(request, monkeypatch):
    chip = simulated_ascend.Chip(request.param)
    simulated_ascend.treat_cpu_as_npu(monkeypatch)
    for module in (torch_npu.npu, _meta_registrations):  # the real function starts a device
        monkeypatch.setattr(module, "get_soc_version", lambda: simulated_ascend.SOC[chip.name])
    with torch.library._scoped_library("npu", "IMPL") as library:
        for name in (npu.FUSION, npu.PROMPT_FLASH):
            library.impl(name, through_real_schema(chip, name), "CPU")
        yield chip


def lacks(chip):
    return simulated_ascend.LACKS_ON_310P if chip.name == "310P" else set()


@pytest.mark.parametrize("limit", [npu.MAX_MASKED_SCORES, 2000])
@pytest.mark.parametrize("case", CASES)
def test_attention(chip, case, limit, monkeypatch):
    monkeypatch.setattr(npu, "MAX_MASKED_SCORES", limit)
    dense_cases.check(CASES[case], "npu", CPU, lacks(chip))


@pytest.mark.parametrize("case", VARLEN_CASES)
def test_varlen_attention(chip, case):
    dense_cases.check_varlen(case, "npu", CPU, lacks(chip))


@pytest.mark.parametrize("mistake", [{"attn_mask": None}, {"pre_tokens": 1}, {"scale": None}])
def test_the_real_schema_refuses_a_wrong_call(chip, mistake):
    x = torch.zeros(1, 4, 2, 16)
    with pytest.raises(RuntimeError, match=r"npu::npu_fusion_attention"):
        torch_npu.npu_fusion_attention(x, x, x, 2, "BSND", **mistake)
    assert not chip.launches
