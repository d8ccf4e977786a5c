"""The parts of Attention Benchmark that need no ComfyUI: measuring, and wording and drawing the results."""

import pytest
import torch

import reference
from attention_backends.nodes.benchmark.chart import BAR_COLOURS, draw_chart
from attention_backends.nodes.benchmark.measure import Measurement, made_up_call, measure
from attention_backends.nodes.benchmark.results import Table
from attention_backends.nodes.benchmark.shape import AttentionShape

SHAPE = AttentionShape(batch=1, heads=2, head_dim=32, grid_thw=(3, 5, 7), dtype=torch.float32)
TABLE = (
    Table("Title", "Subtitle")
    .with_row("ComfyUI", "host", "Its own.", Measurement(2.0, 3 * 2**30, 1e-3))
    .with_row("npu", "dense", "Get an NPU.", None)
    .with_row("slow", "dense", "", Measurement(4.0, 2**19, 2e-3))
    .with_row("sliding_tile", "sparse", "", Measurement(0.25, 2**24, 0.1))
)


def test_the_error_is_relative_to_exact_attention(device):
    call = made_up_call(SHAPE, device)
    exact = reference.attention(call.q, call.k, call.v).float()
    measured = measure(lambda: 1.25 * exact, call, lambda: None)
    assert measured.error == pytest.approx(0.25, abs=1e-3)
    assert SHAPE.bytes_of_q <= measured.peak_bytes < 2 * SHAPE.bytes_of_q  # the output, and not the inputs


def test_rows_follow_comfyuis_own_from_the_fastest_and_are_compared_with_it():
    assert [(row.name, *row.figures) for row in TABLE.rows] == [
        ("ComfyUI", "2.00 s", "1.00x", "3,072 MiB", "1.0e-03"),
        ("sliding_tile", "250 ms", "8.00x", "16 MiB", "1.0e-01"),
        ("slow", "4.00 s", "0.50x", "0.5 MiB", "2.0e-03"),
        ("npu",),
    ]
    assert str(TABLE).splitlines()[-1].split() == ["npu", "Not", "run.", "Get", "an", "NPU."]


def test_the_charts_bars_are_as_long_as_the_times():
    (pixels,) = (draw_chart(TABLE) * 255).round()

    def length(colour):
        return int((pixels == torch.tensor(list(bytes.fromhex(colour[1:])))).all(-1).sum(1).max())

    host, dense, sparse = (length(BAR_COLOURS[kind]) for kind in ("host", "dense", "sparse"))
    assert (host, sparse) == pytest.approx((dense / 2, dense / 16), abs=2)


def test_the_chart_shows_a_rows_caveat_and_not_the_rest_of_its_note():
    def chart(note, caveat):
        return draw_chart(TABLE.with_row("other", "dense", note, Measurement(1.0, 1, 0.1), caveat))

    assert torch.equal(chart("C:/Users/me/python.exe", "Estimated."), chart("", "Estimated."))
    assert chart("", "Estimated.").shape[1] > chart("", "").shape[1]
