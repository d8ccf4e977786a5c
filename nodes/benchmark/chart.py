"""The benchmark's table as a bar chart, to save or share."""

import textwrap

import torch
from torch import Tensor

from .results import Table

WIDTH, MARGIN, ROW_HEIGHT = 1200, 40, 48
BARS_LEFT, BARS_RIGHT, COLUMN_WIDTH = 280, 640, 130
FOOTNOTE_HEIGHT, FOOTNOTE_LETTERS = 28, 115
GROUND, INK, QUIET_INK = "#202124", "#f1f3f4", "#a8adb3"
BAR_COLOURS = {"host": "#80868b", "dense": "#3b8ff3", "sparse": "#f5a524", "rival": "#b380f0"}


def draw_chart(table: Table) -> Tensor:
    """An IMAGE: (1, height, width, 3) from 0 to 1."""
    import numpy
    from PIL import Image, ImageDraw

    rows = table.timed_rows
    slowest = max((row.seconds for row in rows), default=0.0)
    top = 146
    footnotes, footnotes_top = _footnotes(table), top + (len(rows) + 1) * ROW_HEIGHT + 12
    image = Image.new("RGB", (WIDTH, footnotes_top + (len(footnotes) + 1) * FOOTNOTE_HEIGHT), GROUND)
    draw = ImageDraw.Draw(image)

    def write(x: int, y: int, text: str, colour: str = INK, size: int = 22, anchor: str = "lm") -> None:
        draw.text((x, y), text, colour, anchor=anchor, font_size=size)

    def write_figures(y: int, figures: tuple[str, ...], colour: str) -> None:
        for column, figure in enumerate(figures, 1):
            write(BARS_RIGHT + column * COLUMN_WIDTH, y, figure, colour, anchor="rm")

    write(MARGIN, 50, table.title, size=28)
    write(MARGIN, 90, table.subtitle, QUIET_INK)
    write_figures(top, table.columns, QUIET_INK)
    for number, row in enumerate(rows, 1):
        y = top + number * ROW_HEIGHT
        length = max(4, (BARS_RIGHT - BARS_LEFT) * row.seconds / slowest)
        write(MARGIN, y, row.label)
        draw.rounded_rectangle((BARS_LEFT, y - 13, BARS_LEFT + length, y + 13), 2, BAR_COLOURS[row.kind])
        write_figures(y, table.figures(row), INK)
    for number, line in enumerate(footnotes):
        write(MARGIN, footnotes_top + number * FOOTNOTE_HEIGHT, line, QUIET_INK, 20)
    return torch.from_numpy(numpy.array(image))[None] / 255


def _footnotes(table: Table) -> list[str]:
    notes = [table.advice, table.legend, *(f"{row.name}: {row.caveat}" for row in table.timed_rows if row.caveat)]
    if not_run := [row.name for row in table.rows if row.measured is None]:
        notes.append(f"Not run: {', '.join(not_run)}")
    return [line for note in notes for line in textwrap.wrap(note, FOOTNOTE_LETTERS)]
