"""What one Attention Backend node did in one sampling run."""

import threading
from collections import Counter


class Report:
    """Several threads may write to it. Each sentence is kept once, however often it is given."""

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()  # by what computed them, and why nothing better did
        self.notices: dict[str, None] = {}  # the user did not get what they asked for
        self.notes: dict[str, None] = {}
        self._lock = threading.Lock()

    def count(self, computed_by: str, reason: str = "") -> None:
        with self._lock:
            self.calls[computed_by, reason] += 1

    def warn(self, sentence: str) -> None:
        self.notices[sentence] = None

    def note(self, sentence: str) -> None:
        self.notes[sentence] = None

    def calls_to(self, computed_by: str) -> int:
        return sum(count for (name, _), count in self.calls.items() if name == computed_by)

    def lines(self) -> list[str]:
        lines = [f"Warning: {notice}" for notice in self.notices]
        for (computed_by, reason), count in sorted(self.calls.items(), key=lambda row: (bool(row[0][1]), -row[1])):
            lines.append(f"{counted(count, 'call')}: {computed_by}" + (f" - {reason}" if reason else ""))
        return lines + list(self.notes)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
