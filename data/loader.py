"""Building batches ahead of their use, in worker processes."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from halfstep.data.workers import AbandonedError, start_workers
from halfstep.errors import InputError, RunError

Loaded = dict[str, Tensor] | InputError | RunError


class Batches(Protocol):
    def __getitem__(self, number: int, /) -> dict[str, Tensor]: ...


@runtime_checkable
class FinishedOnDevice(Protocol):
    def finish(self, request: dict[str, Tensor], number: int, /) -> dict[str, Tensor]:
        """Turn what was built on the host, now on the device, into the batch."""


def load_batches(
    batches: Batches,
    numbers: range,
    *,
    workers: int,
    device: torch.device,
    is_stopping: Callable[[], bool] = lambda: False,
) -> Generator[dict[str, Tensor], None, None]:
    """Yield the batches with those numbers, in order. Closing the generator ends the workers.

    It ends early if `is_stopping` holds and the workers are stuck.
    """
    source, workers = _InputErrorsAsValues(batches), min(workers, len(numbers))
    finisher = batches if isinstance(batches, FinishedOnDevice) else None
    is_gpu = device.type == "cuda"
    with ExitStack() as held, suppress(AbandonedError):
        loading: Iterable[Loaded] = map(source.__getitem__, numbers)
        if workers:
            started = start_workers(source, numbers, workers, pin=is_gpu, is_stopping=is_stopping)
            loading = held.enter_context(closing(started))
        elif is_gpu:
            # Without its own generator, the loader would draw from the global one.
            loading = DataLoader(
                source, None, sampler=numbers, pin_memory=True, generator=torch.Generator()
            )
        arriving = _copied_ahead(loading, device) if is_gpu else loading
        for number, batch in zip(numbers, arriving, strict=True):
            if isinstance(batch, Exception):
                raise batch
            yield finisher.finish(batch, number) if finisher and batch else batch


def _copied_ahead(batches: Iterable[Loaded], device: torch.device) -> Iterator[Loaded]:
    """Copy each batch to the GPU on a side stream while the previous batch is in use."""
    side = torch.cuda.Stream(device)

    def send(batch: Loaded) -> tuple[Loaded, torch.cuda.Event]:
        if not isinstance(batch, Exception):
            # Counts are only logged, and reading them back from the GPU would be a host sync.
            names = [name for name in batch if not name.startswith("counts/")]
            with torch.cuda.stream(side):
                batch = batch | {name: batch[name].to(device, non_blocking=True) for name in names}
        return batch, side.record_event()

    for (batch, arrival), _ in pairwise(chain(map(send, batches), [send({})])):
        main = torch.cuda.current_stream(device)
        main.wait_event(arrival)
        for tensor in () if isinstance(batch, Exception) else batch.values():
            if tensor.is_cuda:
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
