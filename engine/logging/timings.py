"""Measuring the time that each phase of training takes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from halfstep.terminal import table

WAITING = "waiting for data"


class Timings:
    def __init__(self, exact_on: torch.device | None = None) -> None:
        """GPU work is asynchronous, so `exact_on` syncs a device after each phase, at a cost."""
        self.seconds: dict[str, float] = defaultdict(float)
        self._exact_on = exact_on
        self._started = time.perf_counter()

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        if self._exact_on is None:
            yield
        else:
            with torch.profiler.record_function(phase):
                yield
                if self._exact_on.type == "cuda":
                    torch.cuda.synchronize(self._exact_on)
        self.seconds[phase] += time.perf_counter() - start

    def breakdown(self) -> dict[str, float]:
        total = time.perf_counter() - self._started
        return {**self.seconds, "other": total - sum(self.seconds.values())}

    def describe(self) -> str:
        seconds = self.breakdown()
        rows = [
            [f"  {phase}", f"{each:.2f} s", f"{each / sum(seconds.values()):.0%}"]
            for phase, each in seconds.items()
        ]
        return f"Where the time went:\n{table(rows)}"
