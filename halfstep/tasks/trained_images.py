"""A run's record of the images that it has trained on, which keeps them out of its validation."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from halfstep.data.dataset import ImageSplit, Split, SplitDataset
from halfstep.data.readers.hold_out import relative_paths, stable_hash
from halfstep.data.subsets import gather
from halfstep.errors import InputError
from halfstep.tasks.base import Dataset, Metadata

# A tensor of the checksums of all images ever trained on and, where validation images are held out,
# of their paths' hashes, which outlast an edit. Exports leave it out.
RECORD = "trained_on"
HOLDS_OUT = "holds_out"
_WITHDRAWN = "withdrawn_from_val"  # indices into the validation split, as it is read


def continue_split(dataset: Dataset, saved: Metadata) -> tuple[Dataset, Metadata]:
    """Withdraw from validation what the run has trained on, and return the metadata to save.

    `saved` is the run's metadata, or empty for a new run.
    """
    metadata: Metadata = {"fingerprint": dataset.fingerprint()}
    # Unlabelled images have no validation: they are watched on a part of the training split.
    if not isinstance(dataset, SplitDataset) or not dataset.classes:
        return dataset, metadata
    before = _record(saved)
    withdrawn = saved.get(_WITHDRAWN, [])
    if saved.get("fingerprint") not in (None, metadata["fingerprint"]):
        withdrawn = np.flatnonzero(np.isin(_keys(dataset)["val"], before).any(axis=1)).tolist()
        if RECORD not in saved and dataset.is_held_out:
            dataset.notes.append(
                "The dataset has changed, and these weights have no record of their images. The "
                "held-out images may now include some that they were trained on, which inflates "
                "scores."
            )
    if withdrawn:
        dataset = _withdraw(dataset, withdrawn)
    record = torch.from_numpy(np.union1d(before, _keys(dataset)["train"]))
    return dataset, metadata | {
        RECORD: record,
        _WITHDRAWN: withdrawn,
        HOLDS_OUT: dataset.is_held_out,
    }


def count_trained(split: Any, saved: Metadata) -> int:
    """How many of a split's image files the run has trained on, under any name."""
    if not isinstance(split, Split | ImageSplit) or not split.images.path(0):
        return 0
    return int(np.isin(_checksums(split), _record(saved)).sum())


def _withdraw(dataset: SplitDataset[Any], withdrawn: list[int]) -> SplitDataset[Any]:
    train, val = dataset.train, dataset.val
    kept = sorted(set(range(len(val))) - set(withdrawn))
    if not kept or (val.has_boxes and not any(val.ground_truth(at) for at in kept)):
        raise InputError(
            "The dataset's images have changed, and the run has trained on every labelled one that "
            "would now validate it. Restore the dataset, or add new validation images."
        )
    splits = {"val": gather((val, kept))}
    outcome = "are left out"
    if dataset.is_held_out:
        splits["train"] = gather((train, range(len(train))), (val, withdrawn))
        outcome = "stay in the training split"
    first = val.images.path(withdrawn[0]) or f"number {withdrawn[0]}"
    note = (
        f"Validation images that {outcome}, since the run has trained on them: "
        f"{len(withdrawn):,} (first: {first})."
    )
    return replace(dataset, splits=dataset.splits | splits, notes=[*dataset.notes, note])


def _record(saved: Metadata) -> NDArray[np.int64]:
    return np.asarray(saved.get(RECORD, []), np.int64)


def _keys(dataset: SplitDataset[Any]) -> dict[str, NDArray[np.int64]]:
    """For train and val, an (N, 1 or 2) array of what the record would hold of each image."""
    splits = dataset.train, dataset.val
    columns = [np.concatenate([_checksums(each) for each in splits])]
    if dataset.is_held_out:
        paths = [str(each.images.path(at)) for each in splits for at in range(len(each))]
        columns.append(np.array([stable_hash(path) for path in relative_paths(paths)], np.int64))
    train, val = np.split(np.column_stack(columns), [len(dataset.train)])
    return {"train": train, "val": val}


def _checksums(split: Split | ImageSplit) -> NDArray[np.int64]:
    return np.array([split.images.checksum(at) for at in range(len(split))], np.int64)
