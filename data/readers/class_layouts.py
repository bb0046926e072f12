"""Telling the split folders from the class folders in a tree of images."""

import os
from collections import defaultdict
from collections.abc import Collection

from halfstep.class_names import clean_name
from halfstep.data.readers.file_index import FileIndex, name_key, split_path, written_parts
from halfstep.data.readers.ledger import Ledger
from halfstep.data.readers.split_lists import find_lists, list_entries, readings
from halfstep.data.readers.split_names import plain_role, role_in_name, role_of
from halfstep.data.readers.splits import NO_TRAINING_SPLIT

NO_CLASS = ""
_HELD_OUT = ("val", "test")

ByClass = dict[str, list[str]]
Layout = dict[str, ByClass]  # by split. It always has `train`, and need not hold every file.


def find_layout(files: list[str], index: FileIndex, ledger: Ledger) -> Layout:
    if index.version == 1:
        return _version_1_layout(files)
    layout = _in_split_folders(files) or _in_wrapper(files) or _beside_flat_splits(files)
    layout = layout or _inside_class_folders(files) or {"train": _by_class(files)}
    if "train" not in layout:
        if len(layout) > 1:
            ledger.notes.append(NO_TRAINING_SPLIT)
        first = layout.pop("val") if "val" in layout else layout.pop("test")
        layout = {"train": first, **layout}
    if "val" not in layout:
        layout |= _by_lists(layout["train"], index, ledger)
    return layout


def class_names(by_class: ByClass) -> set[str]:
    return by_class.keys() - {NO_CLASS}


def _in_split_folders(files: list[str]) -> Layout:
    """Find split folders that have class folders inside, such as training_set/cat."""
    folders = _by_folder(files)
    folders.pop(NO_CLASS, None)
    roles = {name: role for name in folders if (role := role_in_name(name, 2))}
    if not roles:
        return {}
    inside = {name: class_names(_by_class(members)) for name, members in folders.items()}
    deep = {name: role for name, role in roles.items() if len(inside[name]) > 1}
    trains = [name for name in deep if deep[name] == "train"]
    trains = trains or [name for name in deep if deep[name] == "trainval"]
    held = {name: role for name, role in roles.items() if role in _HELD_OUT}
    held_classes = {each for name in held for each in _folder_names(folders[name])} - {*held}

    layout: Layout = {}
    if any(role_of(name) or 3 * len(folders[name]) >= len(files) for name in trains):
        for name in trains:  # A validation folder may have been made inside the training one.
            _merge(layout, _in_split_folders(folders[name]) or {"train": _by_class(folders[name])})
    elif held_classes & folders.keys():  # The training classes lie beside the held-out folder.
        held = {name: role for name, role in held.items() if name in deep or role_of(name)}
        layout["train"] = {name: each for name, each in folders.items() if name not in held}
    elif twins := [name for name in folders if name not in held and inside[name] & held_classes]:
        layout["train"] = _by_class(max((folders[name] for name in twins), key=len))
    elif not any(role_of(name) or held.keys() == folders.keys() for name in held if name in deep):
        return {}
    known = class_names(layout.get("train", {}))
    for name, role in held.items():
        _merge(layout, {role: _by_known_class(folders[name], _common_folder(files), known)})
    return layout


def _in_wrapper(files: list[str]) -> Layout:
    """Find a split dataset in a subfolder. Of several versions of it, the largest is read."""
    folders = [each for name, each in _by_folder(files).items() if name != NO_CLASS]
    found = [(_in_split_folders(each) or _in_wrapper(each), len(each)) for each in folders]
    found = [(layout, size) for layout, size in found if "train" in layout]
    if len(found) > 1 and not set.intersection(*(class_names(each["train"]) for each, _ in found)):
        return {}  # The subfolders are the classes.
    return max(found, key=lambda each: each[1], default=({}, 0))[0]


def _beside_flat_splits(files: list[str]) -> Layout:
    """Find split folders that hold images directly, and so have no classes."""
    folders = _by_class(files)
    names = class_names(folders)
    strict = {name: role for name in names if (role := role_of(name))}
    loose = {name: role for name in names if (role := role_in_name(name, 2))}
    # bullet_train and test_tube are classes, but cars_train and cars_test are not.
    is_one_family = len({name_key(name)[:3] for name in loose}) == 1 and loose.keys() == names
    roles = loose if is_one_family else strict
    held = {name: role for name, role in roles.items() if role in _HELD_OUT}
    if len(set(roles.values())) > 1 and ("train" in roles.values() or roles.keys() == names):
        layout: Layout = {}
        for name in sorted(roles):
            _merge(layout, {roles[name].replace("trainval", "train"): {NO_CLASS: folders[name]}})
        return layout
    # Beside cats and dogs, `train` is a class, and so is `valid` beside `invalid`.
    if not held or len(names - held.keys()) < 2 or "invalid" in map(name_key, names):
        return {}
    unclassed = [file for name in sorted(held) for file in folders.pop(name)]
    return {"train": folders, "test": {NO_CLASS: unclassed}}


def _inside_class_folders(files: list[str]) -> Layout:
    """Find splits that are made within each class, such as cat/train and cat/test."""
    top = _common_folder(files)
    roles = {
        folder: next(filter(None, map(role_of, folder[len(top) :].split(os.sep)[2:])), None)
        for folder in {split_path(file)[0] for file in files}
    }
    if not set(roles.values()) & {*_HELD_OUT}:
        return {}
    layout: Layout = {}
    for name, members in _by_folder(files).items():
        for file in members:
            role = roles[split_path(file)[0]]
            split = layout.setdefault(role if role in _HELD_OUT else "train", {})
            split.setdefault(name, []).append(file)
    return layout


def _by_lists(by_class: ByClass, index: FileIndex, ledger: Ledger) -> Layout:
    """Split by lists such as Food-101's meta/test.txt. Of several folds, the first is taken."""
    lists = {role: files[0] for role, files in find_lists(index, (), ledger).items()}
    if not lists.keys() & {*_HELD_OUT} or len(class_names(by_class)) < 2:
        return {}
    by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for file in (file for members in by_class.values() for file in members):
        folder, stem, _ = split_path(name_key(file))
        by_ending[os.path.basename(folder), stem].append(file)
        by_ending[stem,].append(file)

    def named(entry: str) -> list[str]:
        for written, name in readings(entry):
            parent = map(name_key, written_parts(written)[-2:-1])
            stems = name_key(name), name_key(split_path(name)[1])
            for ending in [(each, stem) for each in parent for stem in stems] + [*zip(stems)]:
                if len(found := by_ending.get(ending, [])) == 1:
                    return found
        return []

    roles: dict[str, str] = {}
    for role in (each for each in ("trainval", "train", *_HELD_OUT) if each in lists):
        entries = {number: named(entry) for number, entry in list_entries(lists[role], ledger)}
        roles |= {
            file: role.replace("trainval", "train") for [file] in filter(None, entries.values())
        }
        heading = 1 if split_path(lists[role])[2] == ".csv" else 0
        stale = [f"{lists[role]}, line {at}" for at in entries if not entries[at] and at != heading]
        if any(entries.values()):
            ledger.used.add(lists[role])
            ledger.count("Lines of a list that name no one image", stale)
    unlisted = None if "train" in roles.values() else "train"
    layout: Layout = {"train": {}}
    for name, members in by_class.items():
        for file in members:
            if split := roles.get(file, unlisted):
                layout.setdefault(split, {}).setdefault(name, []).append(file)
    return layout if layout["train"] else {}


def _version_1_layout(files: list[str]) -> Layout:
    by_role: dict[str, list[str]] = defaultdict(list)
    for folder, members in _by_folder(files).items():
        by_role[plain_role(folder) or ""] += members
    train = _by_folder(by_role["train"]) if "train" in by_role else {}
    if not train or (by_role.keys() == {"train", ""} and not class_names(train)):
        return {"train": _by_folder(files)}
    top, known = _common_folder(files), class_names(train)
    held = {role: by_role[role] for role in _HELD_OUT if role in by_role}
    return {"train": train} | {k: _by_known_class(v, top, known) for k, v in held.items()}


def _merge(layout: Layout, more: Layout) -> None:
    for role, by_class in more.items():
        for name, files in by_class.items():
            layout.setdefault(role, {}).setdefault(name, []).extend(files)


def _common_folder(files: list[str]) -> str:
    return os.path.commonpath(list({file.rpartition(os.sep)[0] or os.sep for file in files}))


def _folder_names(files: list[str]) -> set[str]:
    return {clean_name(os.path.basename(each)) for each in {split_path(f)[0] for f in files}}


def _by_folder(files: list[str]) -> ByClass:
    """Group files by their first folder below the one that holds them all."""
    start, by_folder = len(_common_folder(files).rstrip(os.sep)) + 1, defaultdict(list)
    for file in files:
        first, is_deeper, _ = file[start:].partition(os.sep)
        by_folder[first if is_deeper else NO_CLASS].append(file)
    cleaned: ByClass = {}
    for name, members in by_folder.items():
        cleaned.setdefault(clean_name(name), []).extend(members)
    return cleaned


def _by_class(files: list[str]) -> ByClass:
    """Like `_by_folder`, but a cover picture beside the one real folder does not hide it."""
    folders = _by_folder(files)
    if len(folders) != 2 or 2 * len(loose := folders.get(NO_CLASS, files)) >= len(files):
        return folders
    inner = _by_class(folders[class_names(folders).pop()])
    return inner | {NO_CLASS: loose + inner.get(NO_CLASS, [])} if class_names(inner) else folders


def _by_known_class(files: list[str], top: str, known: Collection[str]) -> ByClass:
    """Group a held-out split's images by class; there may be only one."""
    wrappers = map(clean_name, _common_folder(files)[len(top) :].split(os.sep)[2:])
    only = next((name for name in wrappers if name in known), None)
    folders = _by_folder(files)
    if only:
        return {only: files}
    return folders if folders.keys() & known else _by_class(files)
