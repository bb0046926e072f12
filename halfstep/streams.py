"""Standard output and error as streams that cannot end or hold up a run."""

import logging
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from halfstep.errors import first_line

log = logging.getLogger(__name__)

_CHUNK_CHARACTERS = 1000  # In UTF-8 they fit the 4 KiB that a writable pipe takes at once.
_PATIENCE_SECONDS = 2


class StandardStream:
    """Writes to whatever `sys.stdout` or `sys.stderr` is at the time, and never raises."""

    def __init__(self, name: Literal["stdout", "stderr"]) -> None:
        self._name = name
        self._may_skip = self._is_skipping = False

    @property
    def _stream(self) -> Any:
        stream = getattr(sys, self._name)  # None if the process was started with it closed
        return getattr(stream, "rich_proxied_file", stream)  # A progress bar wraps the stream.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def never_blocking(self) -> Iterator[None]:
        """Within the block, skip what a stalled reader, such as a pager, does not take."""
        before, self._may_skip = self._may_skip, os.name == "posix"  # Windows cannot poll a pipe.
        try:
            yield
        finally:
            self._may_skip = before

    def write(self, text: str) -> None:
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            if self._may_skip and self._is_stalled():
                self._is_skipping = True
                return
            gap = "\n(Output was left out here. train.log has it.)\n" if self._is_skipping else ""
            self._is_skipping = False
            self._send(gap + text[start : start + _CHUNK_CHARACTERS])

    def flush(self) -> None:
        if not self._is_skipping:
            self._send("")

    def _is_stalled(self) -> bool:
        patience = 0 if self._is_skipping else _PATIENCE_SECONDS
        try:
            return not select.select([], [self._stream], [], patience)[1]
        except (OSError, TypeError, ValueError):  # It is closed, or is not a file.
            return False

    def _send(self, text: str) -> None:
        stream = self._stream
        if stream is None or getattr(stream, "closed", False):
            return
        try:
            stream.write(text)
            stream.flush()
        except OSError as error:
            # Unwritten text stays buffered, and would fail again at each fork and at the exit.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), stream.fileno())
            message = f"Nothing more is printed to {self._name} ({first_line(error)})."
            log.debug(message)
            if self is stdout and not isinstance(error, BrokenPipeError):  # `| head` is no fault.
                stderr.write(f"Warning: {message}\n")


stdout, stderr = StandardStream("stdout"), StandardStream("stderr")
