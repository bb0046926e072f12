"""From `data.train`, `data.val` and `data.transform` to a user's datasets and transform."""

import copy
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.config.datasets import DataBase
from halfstep.config.targets import TARGET, find_targets, instantiate, missing_targets_error
from halfstep.config.validation import set_key
from halfstep.data.dataset import SplitDataset
from halfstep.data.own_datasets import NO_LABEL, FreshSamples, OwnSamples, Scanned, gather_split
from halfstep.data.readers.hold_out import Candidate, hold_out
from halfstep.data.sample_batches import check_map_style
from halfstep.engine.device import usable_cores
from halfstep.errors import InputError, bulleted

log = logging.getLogger(__name__)

_MIN_SAMPLES_FOR_WORKERS = 5_000
_V1_TRANSFORM = re.compile(r"torchvision\.transforms\.(?:transforms\.|autoaugment\.)?([A-Z]\w*)")
_KEYS_FOR_FILES = ("rename", "classes", "encoding", "pixel_range")
_NO_UPDATE_CHECK = "NO_ALBUMENTATIONS_UPDATE"


def build_datasets(data: DataBase) -> dict[str, Any]:
    """The user's map-style datasets, by split."""
    trees = {name: tree for name, tree in (("train", data.train), ("val", data.val)) if tree}
    if missing := [key for key, target in find_targets(trees, "data").items() if not target]:
        raise missing_targets_error(missing, {"data": data.name})
    datasets = {}
    for name, tree in trees.items():
        with _offline():
            datasets[name] = instantiate(f"data.{name}", tree)
        check_map_style(datasets[name], f"data.{name}")
        if not len(datasets[name]):
            raise InputError(f"data.{name}: {tree[TARGET]} has no samples. Check its arguments.")
    return datasets


def build_transform(data: DataBase) -> Callable[..., Any] | None:
    if data.transform is None:
        return None
    from torchvision.transforms import v2  # a slow import

    from halfstep.data.transforms import SampleTransform

    # torchvision's v2 transforms take the arguments of v1's, and move boxes too.
    tree = copy.deepcopy({"transform": data.transform})
    for key, target in find_targets(tree).items():
        if (found := _V1_TRANSFORM.fullmatch(str(target))) and hasattr(v2, found[1]):
            set_key(tree, key, f"{v2.__name__}.{found[1]}")
    if missing := [key for key, target in find_targets(tree, "data").items() if not target]:
        raise missing_targets_error(missing, {"data": data.name})
    with _offline():
        transform = instantiate("data.transform", tree["transform"])
    if not callable(transform):
        raise InputError(f"data.transform: gives a {type(transform).__name__}, not a callable.")
    return SampleTransform(transform)


def fresh_samples(data: DataBase, dataset: SplitDataset[Any]) -> FreshSamples | None:
    """None if the training samples are the same in every epoch, and so can be cached."""
    if not data.draws_samples:
        return None
    return FreshSamples(dataset.train, len(dataset.classes), build_transform(data))


def read_own_dataset(data: DataBase, *, has_boxes: bool, to_train: bool) -> SplitDataset[Any]:
    """`to_train` holds validation samples out of `data.train` if there is no `data.val`."""
    datasets, notes = build_datasets(data), unused_root(data)
    if unused := [f"data.{key}" for key in _KEYS_FOR_FILES if getattr(data, key)]:
        notes.append(f"Not applied to data.train and data.val: {', '.join(unused)}.")
    if to_train and "train" not in datasets:
        raise InputError("data.train is needed beside data.val: the dataset to train on.")
    sources = {
        name: OwnSamples(f"data.{name}", each, has_boxes=has_boxes)
        for name, each in datasets.items()
    }
    rows = {name: _scan(source, data.skip_bad, notes) for name, source in sources.items()}
    classes = _classes(datasets, rows, has_boxes=has_boxes)
    if to_train and "val" not in rows:
        sources["val"] = sources["train"]
        rows["train"], rows["val"] = _hold_out(rows["train"], data.val_fraction, notes)
        notes.append(f"There is no data.val, so {len(rows['val']):,} samples are held out.")
    splits = {name: gather_split(sources[name], each) for name, each in rows.items()}
    if not to_train and len(splits) == 1:  # The readers call a dataset's only split `train`.
        splits = {"train": splits.popitem()[1]}
    for name, split in splits.items():
        if has_boxes and to_train and not len(split.labels):
            raise InputError(f"{sources[name].key}: no {name} image has an object.")
    return SplitDataset(describe_source(data), classes, splits, notes)


def describe_source(data: DataBase) -> str:
    targets = (tree[TARGET] for tree in (data.train, data.val) if tree)
    return ", ".join(dict.fromkeys(targets))


def unused_root(data: DataBase) -> list[str]:
    """`data.root` only reaches a user's dataset through an interpolation."""
    if not data.root or Path(data.root).name in str([data.train, data.val]):
        return []
    return ["data.root is not read, since data.train and data.val do not use ${data.root}."]


def classes_of(dataset: Any) -> list[str]:
    """The names in `classes`, as torchvision's datasets have them, also behind a Subset."""
    if (names := getattr(dataset, "classes", None)) is not None:
        return [str(name) for name in names]
    inner = getattr(dataset, "dataset", None) or next(iter(getattr(dataset, "datasets", ())), None)
    return [] if inner is None else classes_of(inner)


def _scan(source: OwnSamples, skip_bad: bool, notes: list[str]) -> list[Scanned]:
    count, workers = len(source.dataset), 0
    if count >= _MIN_SAMPLES_FOR_WORKERS:
        log.info(f"Reading the {count:,} samples of {source.key} once, for their sizes and labels.")
        workers = min(16, usable_cores() - 1)
    scanned = source.scan(workers)
    rows = [each for each in scanned if isinstance(each, Scanned)]
    problems = [each for each in scanned if isinstance(each, InputError)]
    listing = bulleted([str(each) for each in problems])
    if not rows:
        raise problems[0]
    if problems and not skip_bad:
        raise InputError(f"Mend these samples, or leave them out: data.skip_bad=true\n{listing}")
    if problems:
        notes.append(f"Samples left out for being broken: {len(problems):,}.\n{listing}")
    if dropped := sum(row.dropped_boxes for row in rows):
        notes.append(
            f"Boxes of {source.key} left out for having no area on their image: {dropped:,}."
        )
    return rows


def _classes(
    datasets: dict[str, Any], rows: dict[str, list[Scanned]], *, has_boxes: bool
) -> list[str]:
    """Named by the datasets, or else numbered. There are none if any image lacks a label."""
    targets = [row.target for each in rows.values() for row in each]
    labels = np.concatenate([each.labels for each in targets]) if has_boxes else np.array(targets)
    if (labels == NO_LABEL).any():
        return []
    named = [names for each in datasets.values() if (names := classes_of(each))]
    if any(names != named[0] for names in named):
        raise InputError("data.train and data.val have different `classes`. Give both one list.")
    classes = named[0] if named else [str(label) for label in range(labels.max(initial=0) + 1)]
    if len(labels) and not 0 <= labels.min() <= labels.max() < len(classes):
        raise InputError(
            f"The labels run from {labels.min()} to {labels.max()}, but must index the dataset's "
            f"{len(classes)} `classes`, from 0. If 0 is the background, list it first."
        )
    return classes


def _hold_out(
    rows: list[Scanned], fraction: float, notes: list[str]
) -> tuple[list[Scanned], list[Scanned]]:
    """Samples have no file names, so their checksums take that place."""
    if len(rows) < 2:
        raise InputError("data.train has one sample, so none can be held out. Give data.val.")
    held = hold_out([Candidate(str(row.checksum), row.checksum) for row in rows], fraction, notes)
    return [row for at, row in enumerate(rows) if at not in held], [rows[at] for at in sorted(held)]


@contextmanager
def _offline() -> Iterator[None]:
    """Importing albumentations would otherwise ask the internet for its newest version."""
    is_ours = _NO_UPDATE_CHECK not in os.environ
    os.environ.setdefault(_NO_UPDATE_CHECK, "1")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_NO_UPDATE_CHECK, None)
