"""Callbacks that time a run from inside. They import nothing that a user's run would not."""

import json
import os
import time
from collections.abc import Mapping

import halfstep


class ExitAtFirstUpdate(halfstep.Callback):
    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        os._exit(0)


class UntilReached(halfstep.Callback):
    """Ends the run at an AP50, and prints each evaluation's [CPU seconds, AP50]."""

    def __init__(self, goal: float) -> None:
        self._goal = goal
        self._curve: list[tuple[float, float]] = []

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._curve.append((time.process_time(), metrics["ap50"]))
        if metrics["ap50"] >= self._goal:
            self.on_end(None)

    def on_end(self, result: object) -> None:
        os.write(1, f"\n{json.dumps(self._curve)}\n".encode())
        os._exit(0)


if __name__ == "__main__":  # What `ExitAtFirstUpdate` is set against.
    import torch  # noqa: F401

    os._exit(0)
