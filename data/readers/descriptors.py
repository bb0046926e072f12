"""The files that describe a YOLO dataset: Ultralytics' YAML and darknet's `.data`."""

import os
from dataclasses import dataclass, field
from typing import Any

import yaml

from halfstep.class_names import clean_name, read_names
from halfstep.data.readers.file_index import FileIndex, split_path, written_parts
from halfstep.data.readers.splits import role_of
from halfstep.errors import InputError
from halfstep.text_files import read_text

SUFFIXES = (".yaml", ".yml", ".data")
_MAX_BYTES = 2**22
_FOLDERS_ABOVE = 2


@dataclass
class Descriptor:
    file: str
    names: list[str] = field(default_factory=list)
    class_count: int | None = None
    has_keypoints: bool = False
    splits: dict[str, list[str]] = field(default_factory=dict)  # folders and lists that exist
    missing: list[str] = field(default_factory=list)


def read_descriptor(file: str, index: FileIndex) -> Descriptor | None:
    """Parse a dataset YAML or `.data` file. Return None for a file of another kind."""
    keys = _parse_data(file) if split_path(file)[2] == ".data" else _parse_yaml(file)
    if not keys.get("names") and not isinstance(keys.get("train"), str | list):
        return None
    count = str(keys.get("nc") or keys.get("classes") or "")
    descriptor = Descriptor(file, has_keypoints="kpt_shape" in keys)
    descriptor.class_count = int(count) if count.isdecimal() and len(count) < 9 else None
    prefix = keys["path"] if isinstance(keys.get("path"), str) else ""
    for key, value in keys.items():
        if not (role := role_of(key)):
            continue
        for written in value if isinstance(value, list) else [value]:
            if not isinstance(written, str) or written in ("", "null", "~"):
                continue
            if found := locate(written, prefix, file):
                descriptor.splits.setdefault(role, []).append(found)
            else:
                descriptor.missing.append(f"{key}: {written}")
    descriptor.names = _names(keys.get("names"), prefix, file, index)
    if descriptor.names and descriptor.class_count not in (None, len(descriptor.names)):
        raise InputError(
            f"{file}: states {descriptor.class_count} classes but names {len(descriptor.names)}. "
            "Make them agree."
        )
    return descriptor


def _parse_data(file: str) -> dict[str, Any]:
    lines = (line.partition("=") for line in read_text(file, _MAX_BYTES).splitlines())
    return {
        key.strip().lower(): value.split(" #")[0].strip().strip("\"'") for key, _, value in lines
    }


def _parse_yaml(file: str) -> dict[str, Any]:
    # Tabs, pasted no-break spaces and quoted Windows paths are not YAML, but are clear enough.
    text = read_text(file, _MAX_BYTES).expandtabs(2).replace("\xa0", " ")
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


def _names(value: Any, prefix: str, file: str, index: FileIndex) -> list[str]:
    if isinstance(value, str):
        if found := locate(value, prefix, file):
            index.watch(found)
            return read_names(found)
        return []
    if isinstance(value, dict):
        if value.keys() != {str(number) for number in range(len(value))}:
            raise InputError(f"{file}: the numbers under 'names' must run from 0 without gaps.")
        value = [value[str(number)] for number in range(len(value))]
    if not all(isinstance(name, str) and name.strip() for name in value or []):
        raise InputError(f"{file}: 'names' must be a list of class names.")
    return [clean_name(name) for name in value or []]


def locate(written: str, prefix: str, file: str) -> str | None:
    """Find a path that may be stale or relative to elsewhere, by its longest existing suffix."""
    home = os.path.dirname(file)
    joined = os.path.expanduser(os.path.join(prefix, written).replace("\\", "/"))
    parts, own_parts = written_parts(joined), written_parts(written)
    bases = [home]
    for _ in range(_FOLDERS_ABOVE):
        bases.append(os.path.dirname(bases[-1]))
    endings = [os.path.join(*parts[cut:]) for cut in range(len(parts))]
    # The dataset's own folder first, so that a copy of it does not read the original.
    own = [os.path.join(home, ending) for ending in endings]
    nearby = [
        os.path.join(base, ending) for ending in endings[:-1] or endings for base in bases[1:]
    ]
    preferred = own if len(own_parts) < 2 else own[:-1]
    for candidate in (*preferred, os.path.join(home, joined), *nearby, *own[-1:]):
        if os.path.exists(candidate):
            return os.path.normpath(candidate)
    return None
