"""Turning signals into a request that the loop honours between updates."""

import os
import platform
import signal
import threading
from types import FrameType
from typing import Any, Self

from halfstep.children import STOP_SIGNALS
from halfstep.errors import InputError

_USUAL_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SHOW_CURSOR = b"\x1b[?25h\n"


class StopRequest:
    """Records the first stop signal. A second Ctrl-C exits at once, without saving."""

    def __init__(self, *, may_exit: bool = True) -> None:
        """Without `may_exit`, as in a caller's process, it raises KeyboardInterrupt instead."""
        self._may_exit = may_exit
        self.signal: signal.Signals | None = None
        self._interrupted = False
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                # `nohup` is honoured. A shell ignores SIGINT in background jobs unasked.
                earlier, is_usual = signal.getsignal(number), number in _USUAL_SIGNALS
                # None is a handler from outside of Python, which could not be put back.
                if earlier is not None and (earlier != signal.SIG_IGN or is_usual):
                    self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def is_set(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted and not self._may_exit:
                raise KeyboardInterrupt
            if self._interrupted:
                if os.isatty(1):
                    os.write(1, _SHOW_CURSOR)  # The progress bar hid the cursor.
                os._exit(128 + number)
            self._interrupted = True
        self.signal = self.signal or signal.Signals(number)


def refuse_on_windows(feature: str, way_out: str) -> None:
    """Refuse a feature that needs to signal its child processes, which Windows cannot do."""
    if platform.system() == "Windows":
        raise InputError(
            f"{feature} cannot run on Windows, which has no signal to make a process save and "
            f"stop. {way_out}, or use WSL 2."
        )
