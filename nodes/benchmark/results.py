"""The benchmark's results in words. The text output, the chart and the node's panel all show this one table."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from .measure import Measurement

Kind = Literal["host", "dense", "sparse"]


@dataclass(frozen=True)
class Row:
    name: str
    kind: Kind
    note: str  # what computed the call, or else why nothing did and the remedy
    seconds: float | None = None
    figures: tuple[str, ...] = ()  # one for each of the table's columns
    caveat: str = ""  # the end of `note`. The chart shows no more, since the rest may name the user's folders


@dataclass(frozen=True)
class Table:
    title: str
    subtitle: str
    rows: tuple[Row, ...] = ()  # ComfyUI's own attention, then the others from the fastest
    columns: tuple[str, ...] = ("time", "speed", "memory", "error")

    @property
    def timed_rows(self) -> list[Row]:
        return [row for row in self.rows if row.figures]

    def with_row(self, name: str, kind: Kind, note: str, measured: Measurement | None, caveat: str = "") -> "Table":
        row = Row(name, kind, f"{note} {caveat}".strip(), caveat=caveat)
        if measured is not None:
            host_seconds = self.rows[0].seconds if self.rows else None
            row = replace(row, seconds=measured.seconds, figures=_figures(measured, host_seconds or measured.seconds))
        rows = sorted((*self.rows, row), key=lambda row: (row.kind != "host", row.seconds or math.inf))
        return replace(self, rows=tuple(rows))

    def with_status(self, status: str) -> "Table":
        return replace(self, subtitle=f"{self.subtitle}: {status}")

    def __str__(self) -> str:
        width = max(len(row.name) for row in self.rows)

        def line(name: str, figures: tuple[str, ...], note: str) -> str:
            return f"{name:<{width}}{''.join(f'{figure:>11}' for figure in figures)}  {note}".rstrip()

        rows = (line(row.name, row.figures, row.note if row.figures else f"Not run. {row.note}") for row in self.rows)
        return "\n".join([self.title, self.subtitle, line("", self.columns, ""), *rows])


def _figures(measured: Measurement, host_seconds: float) -> tuple[str, ...]:
    seconds, peak = measured.seconds, measured.peak_bytes
    return (
        f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms",
        f"{host_seconds / seconds:.2f}x",
        f"{peak / 2**20:,.{1 if peak < 10 * 2**20 else 0}f} MiB",
        f"{measured.error:.1e}",
    )
