"""Streams and events. All work runs at once, so they only record which stream was chosen."""

from contextlib import contextmanager

from tests.simulated_cuda.counting import counts


def synchronize(_device_or_stream=None):
    counts.add_sync()


class Event:
    synchronize = synchronize

    def record(self, stream=None):
        pass


class Stream:
    synchronize = synchronize

    def __init__(self, device=None):
        pass

    def record_event(self):
        return Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass


_entered = [Stream()]  # The default stream is at the bottom.


def current_stream(device=None):
    return _entered[-1]


def is_on_side_stream():
    return _entered[-1] is not _entered[0]


@contextmanager
def stream(chosen):
    _entered.append(chosen)
    try:
        yield
    finally:
        _entered.pop()
