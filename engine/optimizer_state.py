"""The state of any `torch.optim.Optimizer`, by weight name and in plain values.

PyTorch numbers the weights and saves every hyperparameter. Names survive a resume that regroups
the weights, and leaving the hyperparameters out lets a resume change them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from halfstep.errors import InputError

# No weight's name starts with a dot.
_GROUPS, _SHARED, _EXTRA = ".param_groups", ".shared_state", ".extra"
_SET_BY_US = ("params", "lr")
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)


class NamedState:
    def __init__(self, optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str]) -> None:
        """Call it before the first step, so that it can tell what the steps change in a group."""
        self._optimizer = optimizer
        self._names = [[names[each] for each in g["params"]] for g in optimizer.param_groups]
        self._initial = tree_map(lambda leaf: leaf, optimizer.state_dict()["param_groups"])
        self._numbers = {
            name: number
            for names_in_group, group in zip(self._names, self._initial, strict=True)
            for name, number in zip(names_in_group, group["params"], strict=True)
        }

    def save(self) -> dict[str, Any]:
        """The tensors are the optimizer's own, and not copies."""
        extra = dict(self._optimizer.state_dict())
        shared, groups = dict(extra.pop("state")), extra.pop("param_groups")
        saved = {name: shared.pop(number, None) for name, number in self._numbers.items()}
        changes = [_changes(*each) for each in zip(groups, self._initial, strict=True)]
        by_group = zip(self._names, changes, strict=True)
        saved[_GROUPS] = {name: changed for names, changed in by_group if changed for name in names}
        saved |= {_SHARED: shared, _EXTRA: extra}
        return {name: _plain(each) for name, each in saved.items() if each}

    def load(self, saved: Mapping[str, Any]) -> None:
        """The optimizer takes over the tensors. A group's state is that of its first weight."""
        states = {self._numbers[name]: saved[name] for name in saved if not name.startswith(".")}
        groups = [
            initial | saved.get(_GROUPS, {}).get(names[0], {})
            for initial, names in zip(self._initial, self._names, strict=True)
        ]
        content = {"state": saved.get(_SHARED, {}) | states, "param_groups": groups}
        self._optimizer.load_state_dict(saved.get(_EXTRA, {}) | content)
        for names, group in zip(self._names, self._optimizer.param_groups, strict=True):
            for name, weight in zip(names, group["params"], strict=True):
                if name in saved and weight in self._optimizer.state:
                    state = self._optimizer.state[weight]
                    state.update(_without_casts(state, saved[name]))


def _changes(group: dict[str, Any], initial: dict[str, Any]) -> dict[str, Any]:
    """What an optimizer keeps in a group beside its hyperparameters, such as a step count."""
    return {
        key: value
        for key, value in group.items()
        if key not in _SET_BY_US
        and (
            key not in initial
            or any(isinstance(leaf, Tensor) for leaf in tree_leaves([value, initial[key]]))
            or value != initial[key]
        )
    }


def _plain(value: Any) -> Any:
    """Refuse what `weights_only` would, since the checkpoint could never be opened."""
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, np.float64 | np.integer | np.bool_):
        return value.item()
    if type(value) not in _PLAIN:
        raise InputError(
            f"optimizer: keeps a {type(value).__name__} in its state, which a checkpoint cannot "
            "hold without running code. Keep tensors, numbers and text, in lists, tuples or dicts."
        )
    return value


def _without_casts(loaded: Any, saved: Any) -> Any:
    """PyTorch's loading casts every tensor to its weight's dtype, and garbles text."""
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _without_casts(each, saved.get(key)) for key, each in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(loaded) == len(saved):
        return type(loaded)(map(_without_casts, loaded, saved))
    return saved if isinstance(saved, str) else loaded
