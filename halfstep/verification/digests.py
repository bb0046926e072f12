"""Checksums of named values, so that states are compared bit for bit without keeping copies."""

import io
import pickle
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.engine.accumulation import unpacked
from halfstep.engine.contract import Batch
from halfstep.engine.gradients import seed_generators

Digests = dict[str, int | None]  # None for a value that cannot be read

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def digests(named: Iterable[tuple[str, Any]]) -> Digests:
    return {name: _digest(value) for name, value in named}


def batch_digests(batch: Batch) -> Digests:
    """Cover what the model would be given, which a `collate_fn` may draw at random."""
    seed_generators(torch.device("cpu"), 0)
    given = unpacked(batch)
    return digests(given.items() if isinstance(given, dict) else [("samples", given)])


def differing(first: Digests, second: Digests) -> list[str]:
    return [name for name in first | second if first.get(name) != second.get(name)]


def tensors_of(model: nn.Module) -> Digests:
    """Cover what a checkpoint holds of the model."""
    return digests(model.state_dict().items())


def plain_attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield what the modules hold and a checkpoint does not, such as non-persistent buffers."""
    for path, module in model.named_modules():
        unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | unsaved).items():
            if name not in _MODULE_INTERNALS:
                yield f"{path}.{name}".lstrip("."), value


def _digest(value: Any) -> int | None:
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().cpu().contiguous()
        return zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data)
    pickler = _ValuePickler(file := io.BytesIO())
    pickler.fast = True  # Its memo would tell equal objects from identical ones.
    try:
        pickler.dump(value)
    except Exception:  # Locks, files, lambdas and cycles each raise something else.
        return None
    return zlib.crc32(file.getvalue())


class _ValuePickler(pickle.Pickler):
    """Gives equal bytes for equal values. It leaves out the model's parts, which have names."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, nn.Module | nn.Parameter):
            return "part of the model"
        return str(_digest(value)) if isinstance(value, Tensor) else None
