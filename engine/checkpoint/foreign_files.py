"""Reading other tools' PyTorch files, which keep their tensors among all kinds of objects."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.serialization import safe_globals

from halfstep.engine.checkpoint.format import (
    DamagedFileError,
    ForeignObjectError,
    is_checkpoint,
    read_torch_file,
)

# The keys under which other tools' checkpoints keep their weights, with EMA weights first.
_STATE_DICT_KEYS = (
    *("ema", "model_ema", "state_dict_ema", "ema_state_dict"),
    *("model", "state_dict", "model_state_dict", "model_state", "net", "weights"),
)
_MAX_KINDS_OF_OBJECT = 100


class _MappingStandIn:
    """Unpickles as a dict, which takes any attributes and items that the real object had."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _ListStandIn:
    def __new__(cls, *_: object) -> Any:
        return []


class _NumpyStandIn:
    """NumPy's objects pickle their state as a tuple, which a dict would not take."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_past_objects(path: Path) -> tuple[Any, list[str]]:
    """Return a file's content, with an inert stand-in for each object, and those objects' types.

    PyTorch's restricted unpickler still does the reading, so nothing that the file names is
    imported or called. It stops at the first type that it does not know, hence the loop.
    """
    refusals: dict[str, ForeignObjectError] = {}
    while True:
        # PyTorch reports a built-in's name without its module.
        names = [prefix + name for name in refusals for prefix in ("", "builtins.")]
        try:
            with safe_globals([(_stand_in(name), name) for name in names]):
                content = read_torch_file(path, verify=not refusals)
            break
        except ForeignObjectError as error:
            if error.name in refusals or len(refusals) == _MAX_KINDS_OF_OBJECT:
                raise  # PyTorch never allows some modules, such as os.
            refusals[error.name] = error
        except DamagedFileError as error:
            raise next(reversed(refusals.values()), error) from None
    if refusals and (is_checkpoint(content) or not find_state_dict(content)):
        raise next(iter(refusals.values()))
    return content, list(refusals)


def find_state_dict(content: Any) -> dict[str, Tensor]:
    """Return the tensors under the first of the usual keys, or else all, under dotted names."""
    return _under_usual_key(content) or dict(_all_tensors(content, (), set()))


def count_unread(content: Any, read: dict[str, Tensor]) -> Counter[str]:
    """Count the tensors that `read` leaves out, such as an optimizer's, by their top-level key."""
    taken = set(map(id, read.values()))
    tensors = _all_tensors(content, (), set())
    return Counter(name.partition(".")[0] for name, each in tensors if id(each) not in taken)


def _stand_in(name: str) -> type:
    if name.startswith("numpy."):
        return _NumpyStandIn
    return _ListStandIn if name == "collections.deque" else _MappingStandIn


def _under_usual_key(content: Any) -> dict[str, Tensor]:
    for key in _STATE_DICT_KEYS:
        if isinstance(content, dict) and isinstance(inner := content.get(key), dict):
            own = {str(name): each for name, each in inner.items() if isinstance(each, Tensor)}
            if tensors := _under_usual_key(inner) or own:
                return tensors
    return {}


def _all_tensors(content: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[Any]:
    if isinstance(content, Tensor):
        if keys:
            yield ".".join(keys), content
    elif isinstance(content, dict | list | tuple) and id(content) not in seen:
        seen.add(id(content))  # A pickled container may hold itself.
        if not isinstance(content, dict):
            content = {f"[{at}]": each for at, each in enumerate(content)}
        for key, each in content.items():
            yield from _all_tensors(each, (*keys, str(key)), seen)
