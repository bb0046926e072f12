"""Pairing a model's tensors with a file's, whose names may have other prefixes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

_WRAPPERS = frozenset({"module", "_orig_mod"})  # from DataParallel, DDP and torch.compile
_LAYER_TENSORS = (".weight", ".bias", ".running_mean", ".running_var")


def without_counters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop batch norm's step counters, which older files lack and nothing here reads."""
    return {
        name: each for name, each in tensors.items() if not name.endswith("num_batches_tracked")
    }


def pair_names(
    own: Mapping[str, Tensor], offered: Mapping[str, Tensor], aliases: Mapping[str, str]
) -> dict[str, str]:
    """Map the model's names to the file's, swapping the prefix that makes the most tensors fit.

    Each offered tensor is tried under its own name and under its alias.
    """
    by_ending = defaultdict(list)
    for name in offered:
        for prefix, ending in dict.fromkeys([*_splits(name), *_splits(aliases[name])]):
            by_ending[ending].append((prefix, name))
    pairings: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    fits: Counter[tuple[str, str]] = Counter()
    for name in own:
        for own_prefix, ending in _splits(name):
            for their_prefix, their_name in by_ending[ending]:
                pairings[own_prefix, their_prefix][name] = their_name
                fits[own_prefix, their_prefix] += own[name].shape == offered[their_name].shape
    return pairings[fits.most_common(1)[0][0]] if fits else {}


def numbered_parent(name: str) -> str | None:
    """Return the module that holds a tensor's numbered block: `a.layer3` for `a.layer3.5.bias`."""
    found = re.match(r"(.+?)\.\d+\.", name)
    return found[1] if found else None


def is_in_block(name: str) -> bool:
    """Whether a tensor's layer lies within a numbered block, as `layer4.1.conv2.weight` does."""
    return bool(re.search(r"\.\d+\.\w+\.", name))


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each (prefix, ending) split of a name. A prefix never includes a layer number."""
    pieces = [piece for piece in name.split(".") if piece not in _WRAPPERS]
    # A transformer's `cls_token` identifies itself, but a `weight` needs its layer's name.
    for cut in range(max(1, len(pieces) - name.endswith(_LAYER_TENSORS))):
        # timm's feature extractors rename `stages.0` to `stages_0`.
        yield ".".join(pieces[:cut]), ".".join(pieces[cut:]).replace("_", ".")
        if pieces and pieces[cut].isdigit():
            return
