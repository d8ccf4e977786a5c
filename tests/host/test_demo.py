"""The demo, on a smaller grid."""

import logging
import sys

import pytest

import demo_attention


@pytest.fixture(params=["nodes", "library"])
def small_demo(request, comfyui, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo", str(comfyui)] if request.param == "nodes" else ["demo"])
    monkeypatch.setattr(demo_attention, "GRID_THW", (9, 29, 32))
    monkeypatch.setattr(demo_attention, "TOKENS", 9 * 29 * 32)
    monkeypatch.setattr(demo_attention, "STEPS", 1)
    monkeypatch.setattr(logging.getLogger("attention_backends"), "propagate", True)  # restored afterwards
    return demo_attention.main


def test_it_prints_both_times_and_passes_its_check(small_demo, capsys):
    assert small_demo() == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Dense ", "times as fast", "passed: error"))


def test_a_wrong_result_fails_it(small_demo, monkeypatch, capsys):
    from attention_backends.backends.sliding_tile import executors

    monkeypatch.setattr(executors, "choose", lambda call: executors.Executor("wrong", lambda call: call.dense.v))
    assert small_demo() == 1
    assert "FAILED" in capsys.readouterr().out
