"""Giving each image one label file, and settling the label files that are left over."""

import os
from collections import Counter
from functools import cache

from halfstep.class_names import shared_length
from halfstep.data.readers.file_index import name_key, proximity, split_path
from halfstep.data.readers.records import ParsedLabels, Record
from halfstep.data.readers.split_names import role_of

SECOND_LABELS = "Label files left out because their image is missing or has a nearer label file"
_ORPHANS = "Label files left out because their image is missing"


def settle_pairs(parsed: ParsedLabels, version: int) -> None:
    """A few labels without an image are a warning. Many mean that something has gone missing."""
    _drop_rivals(parsed, version)
    if version > 1:
        _drop_strays_from_other_splits(parsed)
    if parsed.problems or not _are_few(len(parsed.orphans), len(parsed.records)):
        parsed.problems += [f"{file}: {cause}" for file, cause in parsed.orphans]
        return
    parsed.leave_out(_ORPHANS, [file for file, _ in parsed.orphans])
    # A COCO file is used although some of its images are missing.
    in_use = {record.source for record in parsed.records} if parsed.orphans else set()
    entries = [f"{file}: {cause}".rstrip(".") for file, cause in parsed.orphans if file in in_use]
    parsed.count("Labels left out because their image is missing", entries)


def _are_few(orphans: int, paired: int) -> bool:
    return 2 * orphans <= paired and (orphans <= 20 or 10 * orphans <= paired)


def _drop_strays_from_other_splits(parsed: ParsedLabels) -> None:
    """Numbered names repeat, so a label whose image is gone may match one in another split."""

    @cache
    def are_apart(*folders: str) -> bool:
        first, second = (folder.split(os.sep) for folder in folders)
        common = shared_length(first, second)
        ours, theirs = ({*map(role_of, each[common:])} - {None} for each in (first, second))
        return bool(ours and theirs) and not ours & theirs and "trainval" not in ours | theirs

    kept = []
    for record in parsed.records:
        (folder, stem, _), (other, image_stem, _) = map(split_path, (record.source, record.image))
        if stem == image_stem and are_apart(folder, other):
            parsed.add_orphan(record.source)
        else:
            kept.append(record)
    parsed.records = kept


def _drop_rivals(parsed: ParsedLabels, version: int) -> None:
    """Keep the nearer of two label files that claim one image."""

    def claim(record: Record) -> tuple[object, ...]:
        stems = {name_key(split_path(file)[1]) for file in (record.image, record.source)}
        return version > 1 and len(stems) == 1, *proximity(record.image, record.source)

    owners: dict[str, Record] = {}
    for record in parsed.records:
        owner = owners.setdefault(record.image, record)
        if owner is not record and claim(record) > claim(owner):
            owners[record.image] = record
    rivals = [record for record in parsed.records if owners[record.image] is not record]
    parsed.records = list(owners.values())
    won, lost = (
        Counter(os.path.dirname(record.source) for record in records)
        for records in (parsed.records if rivals else [], rivals)
    )
    repeated = []
    for rival in rivals:
        owner, folder = owners[rival.image], os.path.dirname(rival.source)
        agree = [box[:6] for box in rival.boxes] == [box[:6] for box in owner.boxes]
        is_stray = not won[folder] or _are_few(lost[folder], won[folder])
        if not agree and not (is_stray and claim(rival) < claim(owner)):
            parsed.problems.append(
                f"{rival.source}: its image is missing, or it describes {rival.image} as "
                f"{owner.source} does. Add the image, or remove one of the two."
            )
        else:
            repeated.append(rival)
    parsed.leave_out(SECOND_LABELS, [rival.source for rival in repeated])
    in_use = {record.source for record in parsed.records} if repeated else set()
    twice = [f"{rival.image} in {rival.source}" for rival in repeated if rival.source in in_use]
    parsed.count("Labels left out because their image is missing or already labelled", twice)
