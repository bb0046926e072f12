"""Changing how a layer runs, whatever its class, while its weights and hooks stay as they are."""

from functools import cache
from typing import Any

from torch import nn


def mix_in(mixin: type, module: nn.Module) -> None:
    """Switch a module to a subclass of its own class, in which `mixin`'s methods come first."""
    if not isinstance(module, mixin):
        original: type = type(module)
        module.__class__ = _subclass(mixin, original)


@cache
def _subclass(mixin: type, original: type) -> type:
    def reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
        """Pickle cannot import this class by its name, so it is told how to make it."""
        return _new, (mixin, original), original.__getstate__(module)  # type: ignore[call-arg]

    return type(original.__name__, (mixin, original), {"__reduce_ex__": reduce})


def _new(mixin: type, original: type) -> Any:
    return object.__new__(_subclass(mixin, original))
