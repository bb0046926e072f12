"""Merging and selecting a dataset's classes, and limiting the images of each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from halfstep.class_names import clean_name
from halfstep.data.dataset import ImageDataset, SplitDataset
from halfstep.errors import InputError, did_you_mean

DatasetT = TypeVar("DatasetT", bound=SplitDataset[Any])

_MAX_NAMED = 12


@dataclass(frozen=True)
class ClassChoice:
    rename: Mapping[str, str]
    classes: Sequence[str]  # by their new names; empty keeps all
    is_strict: bool = True  # False for a run's keys on other data, which may lack a class

    def apply(self, dataset: DatasetT) -> DatasetT:
        """Boxes of other classes are dropped, and so are whole images of other classes."""
        if not (self.rename or self.classes):
            return dataset
        notes = list(dataset.notes)
        rename = {clean_name(old): clean_name(new) for old, new in self.rename.items()}
        self._check_known("data.rename", rename, dataset.classes, notes)
        renamed = [rename.get(name, name) for name in dataset.classes]
        # A class that others are merged into keeps its place.
        unchanged = {old for old, new in zip(dataset.classes, renamed, strict=True) if old == new}
        pairs = zip(dataset.classes, renamed, strict=True)
        classes = [*dict.fromkeys(new for old, new in pairs if old == new or new not in unchanged)]
        if wanted := [*dict.fromkeys(map(clean_name, self.classes))]:
            self._check_known("data.classes", wanted, classes, notes)
            classes = [name for name in wanted if name in classes]
        if not dataset.classes:
            return replace(dataset, notes=notes)
        if len(classes) < (1 if dataset.train.has_boxes else 2):
            raise InputError(
                f"data.rename and data.classes leave only {', '.join(classes) or 'nothing'}, which "
                "is too few classes. Keep more."
            )

        label_of = {name: label for label, name in enumerate(classes)}
        labels = np.array([label_of.get(name, -1) for name in renamed], np.int64)
        dropped, files = 0, []
        for split in dataset.splits.values():
            places = np.flatnonzero(labels[split.labels] < 0).tolist()
            dropped += len(places)
            if not split.has_boxes:
                files += [str(path) for at in places if (path := split.images.path(at))]
        why = f"{'Boxes' if dataset.train.has_boxes else 'Images'} left out by data.classes"
        if dropped:
            others = _some([name for name in dict.fromkeys(renamed) if name not in label_of])
            notes.append(f"{why}: {dropped:,} (of {others}).")
        splits = {role: split.relabelled(labels) for role, split in dataset.splits.items()}
        if empty := [role for role in ("train", "val") if role in splits and not len(splits[role])]:
            raise InputError(f"data.classes: leaves no image in the {empty[0]} split. Keep more.")
        splits = {role: split for role, split in splits.items() if len(split)}
        left_out = dataset.left_out | ({why: files} if files else {})
        return replace(dataset, classes=classes, splits=splits, notes=notes, left_out=left_out)

    def _check_known(
        self, key: str, names: Iterable[str], known: list[str], notes: list[str]
    ) -> None:
        if unknown := [name for name in names if name not in known]:
            problem = (
                f"{key}: the dataset has no class '{unknown[0]}'.{did_you_mean(unknown[0], known)} "
                f"It has {_some(known) or 'no classes'}."
            )
            if self.is_strict:
                raise InputError(problem)
            notes.append(problem)


def with_images_per_class(dataset: ImageDataset, limit: int) -> ImageDataset:
    """Keep each class's first `limit` training images, which are the same for every seed."""
    if not dataset.classes:
        raise InputError("data.images_per_class: the images have no classes. Drop the key.")
    train = dataset.train
    is_kept = np.ones(len(train), np.bool_)
    for label in np.unique(train.labels):
        is_kept[np.flatnonzero(train.labels == label)[limit:]] = False
    if not (dropped := np.flatnonzero(~is_kept).tolist()):
        return dataset
    why = "Training images left out by data.images_per_class"
    files = [str(path) for at in dropped if (path := train.images.path(at))]
    return replace(
        dataset,
        splits=dataset.splits | {"train": train.select(np.flatnonzero(is_kept))},
        notes=[*dataset.notes, f"{why}: {len(dropped):,}."],
        left_out=dataset.left_out | ({why: files} if files else {}),
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + (", ..." if len(names) > _MAX_NAMED else "")
