"""How `apply` finds steps and layers in a module that has no pipeline."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attention_backends.backends import adaptive_attention, apply
from bare_module import ADAPTIVE, Attention, tokens

pytestmark = pytest.mark.filterwarnings("error:Attention Backend")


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


def test_a_bare_module_says_that_it_has_no_schedule():
    module = Attention()
    with apply(module, "adaptive_sparse", **ADAPTIVE, by_step="1: dense"), pytest.warns(match="by_step did nothing"):
        assert not module(tokens()).equal(Attention()(tokens()))
