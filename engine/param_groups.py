"""Sorting a model's weights into groups that share a learning rate and a weight decay."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from halfstep.engine.contract import Model
from halfstep.engine.freezing import Freezer, Unfreeze
from halfstep.engine.selection import select
from halfstep.errors import InputError

_KEY = "optimizer.groups"


class GroupRule(NamedTuple):
    """What to set for the matching weights. None leaves a value as it is."""

    patterns: Sequence[str]
    lr_factor: float | None = None
    weight_decay: float | None = None


class ParamGroup(NamedTuple):
    """What the weights of one group have in common."""

    unfreeze: Unfreeze
    lr_factor: float
    weight_decay: float | None  # None for the optimizer's own


def group_weights(
    model: Model,
    freezer: Freezer,
    rules: Sequence[GroupRule] = (),
    layer_decay: float | None = None,
    *,
    decay_all: bool = False,
) -> dict[ParamGroup, list[str]]:
    """Return each group's weight names, with the groups in the order in which they unfreeze."""
    # Biases and norm weights get no weight decay.
    vectors = {name for name in freezer.unfreezes if model.get_parameter(name).ndim <= 1}
    spared = set() if decay_all else vectors
    decays: dict[str, float] = dict.fromkeys(spared, 0.0)
    factors: dict[str, float] = {}
    for rule in rules:
        for pattern in rule.patterns:
            names = select(model, pattern, _KEY) & freezer.unfreezes.keys()
            if not names:
                raise InputError(f"{_KEY}: '{pattern}' matches no weight that is trained.")
            if rule.lr_factor is not None:
                factors |= dict.fromkeys(names, rule.lr_factor)
            if rule.weight_decay is not None:  # A pattern that matches only biases means them.
                decays |= dict.fromkeys(names - spared or names, rule.weight_decay)

    depths = layer_depths(model) if layer_decay else {}
    groups: dict[ParamGroup, list[str]] = {}
    for name, unfreeze in sorted(freezer.unfreezes.items(), key=lambda each: each[1].step):
        factor = factors.get(name, 1.0) * (layer_decay or 1.0) ** depths.get(name, 0)
        groups.setdefault(ParamGroup(unfreeze, factor, decays.get(name)), []).append(name)
    return groups


def layer_depths(model: Model) -> dict[str, int]:
    """Count how many layers each weight lies below the head, for layer-wise decay.

    The head is every part outside the backbone, or the last part if there is no backbone. Each
    other part is one layer, except that each of its repeated blocks counts as a layer too.
    """
    parts = list(model.parts())
    body = [part for part in parts if part.partition(".")[0] == "backbone"] or parts[:-1]
    if not body:
        raise InputError(
            "optimizer.layer_decay: the model has only one part. Name its layers, from input to "
            "output, in its parts() method."
        )
    names = [name for name, weight in model.named_parameters()]
    blocks = _repeated_blocks(model)
    modules = {part: tuple(f"{each}." for each in paths) for part, paths in model.parts().items()}
    members = {part: [n for n in names if f"{n}.".startswith(modules[part])] for part in parts}

    layers: dict[str, int] = {}
    layer, count = None, 0
    for part in body:
        for name in members[part]:
            block = next((each for each in blocks if name.startswith(each)), None)
            count += (part, block) != layer
            layer, layers[name] = (part, block), count
    in_head = {name for part in parts if part not in body for name in members[part]}
    # A weight in no part, such as a position embedding, belongs with the input.
    return {name: 0 if name in in_head else count + 1 - layers.get(name, 1) for name in names}


def _repeated_blocks(model: nn.Module) -> list[str]:
    """The name prefixes of the entries of lists that repeat one class, outermost first."""
    return [
        f"{path}.{name}."
        for path, module in model.named_modules()
        if isinstance(module, nn.Sequential | nn.ModuleList)
        and len({type(child) for child in module}) == 1
        for name, _ in module.named_children()
    ]
