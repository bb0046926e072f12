"""Building batches ahead of their use, in worker processes."""

import gc
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from halfstep.errors import InputError

Loaded = dict[str, Tensor] | InputError


class Batches(Protocol):
    def __getitem__(self, number: int, /) -> dict[str, Tensor]: ...


@runtime_checkable
class FinishedOnDevice(Protocol):
    def finish(self, request: dict[str, Tensor], number: int, /) -> dict[str, Tensor]:
        """Turn what was built on the host, now on the device, into the batch."""


def load_batches(
    batches: Batches, numbers: range, *, workers: int, device: torch.device
) -> Generator[dict[str, Tensor], None, None]:
    """Yield the batches with those numbers, in order. Closing the generator ends the workers."""
    source, workers = _InputErrorsAsValues(batches), min(workers, len(numbers))
    loading: Iterator[Loaded] = map(source.__getitem__, numbers)
    if workers or device.type == "cuda":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more than cores
            loader = DataLoader(
                source,
                batch_size=None,
                sampler=numbers,
                num_workers=workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=_live_and_die_with_parent,
                generator=torch.Generator(),  # or it would draw from the global one
            )
            loading = iter(loader)
    finisher = batches if isinstance(batches, FinishedOnDevice) else None
    try:
        arriving = _copied_ahead(loading, device) if device.type == "cuda" else loading
        for number, batch in zip(numbers, arriving, strict=True):
            if isinstance(batch, InputError):
                raise batch
            yield finisher.finish(batch, number) if finisher and batch else batch
    finally:
        # Workers ignore SIGTERM, so any left to the interpreter's exit would hang it.
        if workers:
            loading._shutdown_workers()  # type: ignore[attr-defined]


def _copied_ahead(batches: Iterable[Loaded], device: torch.device) -> Iterator[Loaded]:
    """Copy each batch to the GPU on a side stream while the previous batch is in use."""
    side = torch.cuda.Stream(device)

    def send(batch: Loaded) -> tuple[Loaded, torch.cuda.Event]:
        if not isinstance(batch, InputError):
            with torch.cuda.stream(side):
                batch = {name: each.to(device, non_blocking=True) for name, each in batch.items()}
        return batch, side.record_event()

    for (batch, arrival), _ in pairwise(chain(map(send, batches), [send({})])):
        main = torch.cuda.current_stream(device)
        main.wait_event(arrival)
        for tensor in () if isinstance(batch, InputError) else batch.values():
            tensor.record_stream(main)  # or its memory could be reused while it is still read
        yield batch


@dataclass
class _InputErrorsAsValues(Dataset[Loaded]):
    """Return an InputError as a value, or DataLoader would add a traceback to its message."""

    batches: Batches

    def __getitem__(self, number: int) -> Loaded:
        try:
            return self.batches[number]
        except InputError as error:
            return error


def _live_and_die_with_parent(_worker: int) -> None:
    """Ignore signals sent to the process group, since the parent still has an update to finish.

    Exit as soon as the parent is gone, since a forked worker also holds the run folder's lock.
    """
    gc.freeze()  # or collecting would copy each page of objects inherited from the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def leave_after_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=leave_after_parent, daemon=True).start()
