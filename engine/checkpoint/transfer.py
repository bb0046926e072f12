"""Loading initial weights whose names or class heads may differ from the model's."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from halfstep.class_names import match_names
from halfstep.engine.checkpoint.weight_sources import Weights
from halfstep.engine.contract import Model
from halfstep.engine.selection import select
from halfstep.errors import InputError

_WRAPPERS = frozenset({"module", "_orig_mod"})  # from DataParallel, DDP and torch.compile
_MAX_NAMED = 6


@dataclass
class Transfer:
    """What happened to each tensor. `skipped` holds the file's names, and the rest the model's."""

    loaded: list[str] = field(default_factory=list)
    rebuilt: list[str] = field(default_factory=list)  # class heads, with matching rows copied
    fresh: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    kept_classes: list[str] = field(default_factory=list)

    def describe(self) -> list[str]:
        lines = [f"loaded {len(self.loaded)} tensors"]
        if self.rebuilt:
            kept = f"the rows of {_list(self.kept_classes)}" if self.kept_classes else "no class"
            lines.append(f"rebuilt for other classes, keeping {kept}: {_modules(self.rebuilt)}")
        if self.fresh:
            lines.append(f"left fresh, {len(self.fresh)} tensors: {_modules(self.fresh)}")
        if self.skipped:
            lines.append(
                f"skipped in the file, {len(self.skipped)} tensors: {_modules(self.skipped)}"
            )
        return lines


@torch.no_grad()
def load_initial_weights(
    model: Model, weights: Weights, classes: Sequence[str], part: str | None = None
) -> Transfer:
    """Copy every tensor that fits into the model, or into its `part` if one is given."""
    own = _loadable(model.state_dict())
    offered = {model.current_name(name): each for name, each in _loadable(weights.tensors).items()}
    wanted = select(model, part, "weights_part") & own.keys() if part else own.keys()
    sources = _match_names({name: each for name, each in own.items() if name in wanted}, offered)
    their_classes = _source_classes(weights, classes)
    own_rows, their_rows = model.class_rows(classes), model.class_rows(their_classes)

    transfer = Transfer(kept_classes=[name for name in classes if name in their_classes])
    for name, tensor in own.items():
        source = offered[sources[name]] if name in sources else None
        if source is None:
            transfer.fresh.append(name)
        elif own_rows.get(name) == their_rows.get(name) and source.shape == tensor.shape:
            tensor.copy_(source)
            transfer.loaded.append(name)
        elif name in own_rows and source.shape == (len(their_rows[name]), *tensor.shape[1:]):
            _copy_rows(tensor, own_rows[name], source, their_rows[name])
            transfer.rebuilt.append(name)
        else:
            transfer.fresh.append(name)
    used = {sources[name] for name in (*transfer.loaded, *transfer.rebuilt)}
    transfer.skipped = [name for name in offered if name not in used]

    # Unrelated networks share a few names and shapes by chance, so at least half must match.
    if not used or 2 * len(used) < min(len(offered), len(wanted)):
        raise InputError(
            f"weights: {weights.origin} does not fit this model: {len(used)} of its {len(offered)} "
            f"tensors match by name and shape. It has {_modules(offered)}; the model has "
            f"{_modules(own)}. Choose the model, or the backbone, that it was made for."
        )
    if broken := [name for name in used if not offered[name].float().isfinite().all()]:
        raise InputError(
            f"weights: {weights.origin} has NaN or infinite values in {_modules(sorted(broken))}. "
            "Use an earlier checkpoint."
        )
    model.after_initial_weights(transfer.fresh)
    return transfer


def _source_classes(weights: Weights, classes: Sequence[str]) -> Sequence[str]:
    """Return the file's classes, spelled as in `classes`, with a placeholder for each unknown.

    If the file's classes have no names and are as many as `classes`, they are assumed equal.
    """
    if weights.classes is None or (not weights.is_named and len(weights.classes) == len(classes)):
        return classes
    matches = match_names(weights.classes, classes) if weights.is_named else {}
    return [
        classes[matches[at]] if at in matches else f"\0{at}" for at in range(len(weights.classes))
    ]


def _loadable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop batch norm's step counters, which older files lack and nothing here reads."""
    return {
        name: each for name, each in tensors.items() if not name.endswith("num_batches_tracked")
    }


def _match_names(own: Mapping[str, Tensor], offered: Mapping[str, Tensor]) -> dict[str, str]:
    """Map the model's names to the file's, swapping the prefix that makes the most tensors fit."""
    by_ending = defaultdict(list)
    for name in offered:
        for prefix, ending in _prefixes_and_endings(name):
            by_ending[ending].append((prefix, name))
    pairings: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    fits: Counter[tuple[str, str]] = Counter()
    for name in own:
        for own_prefix, ending in _prefixes_and_endings(name):
            for their_prefix, their_name in by_ending[ending]:
                pairings[own_prefix, their_prefix][name] = their_name
                fits[own_prefix, their_prefix] += own[name].shape == offered[their_name].shape
    return pairings[fits.most_common(1)[0][0]] if fits else {}


def _prefixes_and_endings(name: str) -> Iterator[tuple[str, str]]:
    """Yield each (prefix, ending) split of a name. A prefix never includes a layer number."""
    pieces = [piece for piece in name.split(".") if piece not in _WRAPPERS]
    for cut in range(max(1, len(pieces) - 1)):
        yield ".".join(pieces[:cut]), ".".join(pieces[cut:])
        if pieces and pieces[cut].isdigit():
            return


def _copy_rows(
    target: Tensor, target_rows: list[Hashable], source: Tensor, source_rows: list[Hashable]
) -> None:
    positions = {row: position for position, row in enumerate(source_rows)}
    for position, row in enumerate(target_rows):
        if row in positions:
            target[position] = source[positions[row]]


def _modules(names: Collection[str]) -> str:
    return _list(list(dict.fromkeys(name.rpartition(".")[0] or name for name in names)))


def _list(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
