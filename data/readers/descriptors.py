"""The files that describe a YOLO dataset: Ultralytics' YAML and darknet's `.data`."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from halfstep.class_names import check_class_count, clean_name
from halfstep.data.readers.file_index import FileIndex, split_path, written_parts
from halfstep.data.readers.ledger import Ledger
from halfstep.data.readers.split_names import plain_role
from halfstep.errors import InputError
from halfstep.text_files import read_text

SUFFIXES = (".yaml", ".yml", ".data")
_MAX_BYTES = 2**22
_FOLDERS_ABOVE = 2
_NAMES_KEY = re.compile(r"^[\"' \t]*names[\"' \t]*[:=]", re.MULTILINE | re.IGNORECASE)
_OTHER_KEY = re.compile(r"^[\"' \t]*(train|nc|classes)[\"' \t]*[:=]", re.MULTILINE | re.IGNORECASE)


@dataclass
class Descriptor:
    file: str
    names: dict[int, str] = field(default_factory=dict)  # by class number, which may have gaps
    names_file: str | None = None
    class_count: int | None = None
    has_keypoints: bool = False
    splits: dict[str, list[str]] = field(default_factory=dict)  # folders and lists that exist
    notes: list[str] = field(default_factory=list)  # about the splits
    guessed: list[str] = field(default_factory=list)  # the file, if its encoding is unknown


def find_descriptor(index: FileIndex, encoding: str | None) -> Descriptor | None:
    """Prefer the shallowest file, then YAML over `.data`, then the one with most splits."""
    found, broken = [], []
    for file in index.files(*SUFFIXES):
        try:
            each = read_descriptor(file, index, encoding)
        except InputError as problem:
            broken.append((file, problem))
            continue
        # A training config may have a `train` key too, but one that names nothing.
        if each and (each.names or each.names_file or each.splits or index.version == 1):
            found.append(each)
    found.sort(
        key=lambda each: (each.file.count(os.sep), each.file.endswith(".data"), -len(each.splits))
    )
    for file, error in broken:
        is_outranked = found and found[0].file.count(os.sep) <= file.count(os.sep)
        if not is_outranked and _is_meant_as_descriptor(file):
            raise error
    if not found:
        return None
    best, *others = found
    if rivals := [
        each for each in others if (each.names, each.splits) != (best.names, best.splits)
    ]:
        best.notes.append(f"{best.file} is read, not {rivals[0].file}. Choose with data.root=FILE.")
    return best


def _is_meant_as_descriptor(file: str) -> bool:
    """An unrelated file that is broken, or huge, must not stop the dataset from being read."""
    if split_path(file)[1].lower() in ("data", "dataset", "obj"):
        return True
    try:
        text = read_text(file, _MAX_BYTES)
    except InputError:
        return False
    return bool(_NAMES_KEY.search(text) and _OTHER_KEY.search(text))


def read_descriptor(file: str, index: FileIndex, encoding: str | None) -> Descriptor | None:
    """Parse a dataset YAML or `.data` file. Return None for a file of another kind."""
    ledger = Ledger(encoding)
    text = ledger.read_text(file, _MAX_BYTES)
    keys = _parse_data(text) if split_path(file)[2] == ".data" else _parse_yaml(text, file)
    if not keys.get("names") and not isinstance(keys.get("train"), str | list):
        return None
    count = str(keys.get("nc") or keys.get("classes") or "")
    descriptor = Descriptor(file, has_keypoints="kpt_shape" in keys, guessed=ledger.guessed)
    descriptor.class_count = int(count) if count.isdecimal() and len(count) < 30 else None
    check_class_count(descriptor.class_count or 0, file)
    prefix = keys["path"] if isinstance(keys.get("path"), str) else ""
    _add_splits(descriptor, keys, prefix, index.version)
    if not isinstance(names := keys.get("names") or [], str):
        descriptor.names = _names(names, file)
    elif found := locate(names, prefix, file, index.version):
        index.watch(found)
        descriptor.names_file = found
    return descriptor


def _add_splits(descriptor: Descriptor, keys: dict[str, Any], prefix: str, version: int) -> None:
    file, missing, passed_over = descriptor.file, [], {}
    for key, value in keys.items():
        if not (role := plain_role(key)):
            continue
        for written in value if isinstance(value, list) else [value]:
            if not isinstance(written, str) or written in ("", "null", "~"):
                continue
            if not (found := locate(written, prefix, file, version)):
                missing.append(f"{key}: {written}")
                continue
            descriptor.splits.setdefault(role, []).append(found)
            passed_over[_locate_by_ending(written, prefix, file)] = found
    if missing and descriptor.splits:
        descriptor.notes.append(f"{file} names what does not exist: {'; '.join(missing)}.")
    named = {each for sources in descriptor.splits.values() for each in sources}
    if others := [each for each in passed_over if each and each not in named]:
        descriptor.notes.append(
            f"{file} names {passed_over[others[0]]}, which is read, and not {others[0]}."
        )


def _parse_data(text: str) -> dict[str, Any]:
    lines = (line.partition("=") for line in text.splitlines())
    return {
        key.strip().lower(): value.split(" #")[0].strip().strip("\"'") for key, _, value in lines
    }


def _parse_yaml(text: str, file: str) -> dict[str, Any]:
    # Tabs, pasted no-break spaces and quoted Windows paths are not YAML, but are clear enough.
    text = text.expandtabs(2).replace("\xa0", " ")
    for attempt in (text, text.replace("\\", "/")):
        try:
            # This loader keeps every scalar as text, so that classes called `no` or `007` survive.
            documents = [each for each in yaml.load_all(attempt, yaml.BaseLoader) if each]
            keys = documents[0] if documents and isinstance(documents[0], dict) else {}
            return {key.lower(): value for key, value in keys.items()}
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{file}, line {mark.line + 1}" if mark else file
            problem = (
                f"{where}: not valid YAML ({getattr(error, 'problem', 'unreadable')}). Repair it."
            )
    if "names" not in text:
        return {}
    raise InputError(problem)


def _names(value: Any, file: str) -> dict[int, str]:
    numbers = list(value) if isinstance(value, dict) else list(map(str, range(len(value))))
    names = list(value.values()) if isinstance(value, dict) else value
    if not all(number.isdecimal() and len(number) < 9 for number in numbers):
        raise InputError(f"{file}: 'names' must go from class numbers to names, as in 0: cat.")
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{file}: 'names' must be a list of class names.")
    check_class_count(len(names), file)
    return dict(sorted(zip(map(int, numbers), map(clean_name, names), strict=True)))


def locate(written: str, prefix: str, file: str, version: int) -> str | None:
    """Find a path that `file` names. One that exists as it is written wins."""
    exact = os.path.normpath(os.path.join(os.path.dirname(file), _joined(prefix, written)))
    if version > 1 and os.path.exists(exact):
        return exact
    return _locate_by_ending(written, prefix, file)


def _joined(prefix: str, written: str) -> str:
    return os.path.expanduser(os.path.join(prefix, written).replace("\\", "/").replace("\0", ""))


def _locate_by_ending(written: str, prefix: str, file: str) -> str | None:
    """Find a path that is stale or relative to elsewhere, by its longest existing suffix."""
    home, joined = os.path.dirname(file), _joined(prefix, written)
    parts, own_parts = written_parts(joined), written_parts(written)
    bases = [home]
    for _ in range(_FOLDERS_ABOVE):
        bases.append(os.path.dirname(bases[-1]))
    endings = [os.path.join(*parts[cut:]) for cut in range(len(parts))]
    own = [os.path.join(home, ending) for ending in endings]
    nearby = [
        os.path.join(base, ending) for ending in endings[:-1] or endings for base in bases[1:]
    ]
    preferred = own if len(own_parts) < 2 else own[:-1]
    for candidate in (*preferred, os.path.join(home, joined), *nearby, *own[-1:]):
        if os.path.exists(candidate):
            return os.path.normpath(candidate)
    return None
