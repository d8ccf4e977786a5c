"""What one patch did in one sampling run, as data. Its text and the editor's panel are views of a `Summary`."""

import threading
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Fact:
    topic: str  # empty where the finding is a sentence of its own
    finding: str

    def __str__(self) -> str:
        return f"{self.topic}: {self.finding}" if self.topic else self.finding


@dataclass(frozen=True)
class Summary:
    headline: str
    notices: tuple[str, ...]
    facts: tuple[Fact, ...]

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"Warning: {notice}" for notice in self.notices), *map(str, self.facts)])


class Report:
    """Several threads may write to it. Each sentence is kept once, however often it is given."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()  # by what computed them, and why nothing better did
        self.notices: dict[str, None] = {}  # the user did not get what they asked for
        self.notes: dict[Fact, None] = {}
        self._lock = threading.Lock()

    def count(self, computed_by: str, reason: str = "") -> None:
        with self._lock:
            self.calls[computed_by, reason] += 1

    def warn(self, sentence: str) -> None:
        self.notices[sentence] = None

    def note(self, finding: str, topic: str = "") -> None:
        self.notes[Fact(topic, finding)] = None

    def calls_to(self, computed_by: str) -> int:
        return sum(count for (name, _), count in self.calls.items() if name == computed_by)

    def facts(self) -> list[Fact]:
        calls = sorted(self.calls.items(), key=lambda row: (bool(row[0][1]), -row[1]))
        return [
            Fact(counted(count, "call"), f"{computed_by} - {reason}" if reason else computed_by)
            for (computed_by, reason), count in calls
        ] + list(self.notes)

    def summary(self, backend: str, finished: bool, *method_facts: Fact) -> Summary:
        headline = f"Attention Backend: {backend}, {counted(self.calls.total(), 'call')}"
        return Summary(
            headline if finished else f"{headline}, stopped early", tuple(self.notices), (*self.facts(), *method_facts)
        )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
