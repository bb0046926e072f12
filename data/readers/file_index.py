"""The files that a dataset's folders hold, and finding one from a name that may be stale."""

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from halfstep.data.image_files import IMAGE_SUFFIXES
from halfstep.errors import InputError, first_line

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")
_RUN_FOLDER = {"train.log", "summary.json"}


def name_key(name: str) -> str:
    """Normalise a file name for comparison: file systems differ in case and in accents."""
    return unicodedata.normalize("NFC", name).casefold()


def split_path(path: str) -> tuple[str, str, str]:
    """Split a path into its folder, stem and lower-case suffix."""
    folder, _, name = path.rpartition(os.sep)
    stem, dot, suffix = name.rpartition(".")
    return (folder, stem, f".{suffix.lower()}") if dot else (folder, name, "")


def written_parts(text: str) -> list[str]:
    """Split a path that was written on any operating system into its names."""
    return [part for part in re.split(r"[\\/]", text) if part not in ("", ".", "..")]


def shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def walk(root: str) -> Iterator[os.DirEntry[str]]:
    """Yield every file below `root` in a fixed order, following links. Hidden ones are skipped."""
    pending = [(root, frozenset[str]())]
    while pending:
        folder, above = pending.pop()
        if (real := os.path.realpath(folder)) in above:
            continue
        try:
            with os.scandir(folder) as listing:
                entries = sorted((e for e in listing if e.name[0] != "."), key=lambda e: e.name)
        except OSError as error:
            raise InputError(f"{folder}: cannot be listed ({first_line(error)}).") from None
        if above and {entry.name for entry in entries} >= _RUN_FOLDER:
            continue
        folders = [
            entry for entry in entries if entry.is_dir() and entry.name not in _SYSTEM_FOLDERS
        ]
        pending += [(entry.path, above | {real}) for entry in reversed(folders)]
        # A dangling link is kept, so that its reader can name it; a pipe would hang the reader.
        yield from (e for e in entries if e.is_file() or (e.is_symlink() and not e.is_dir()))


def image_files(root: str) -> list[str]:
    return [entry.path for entry in walk(root) if split_path(entry.name)[2] in IMAGE_SUFFIXES]


def stamp(source: str) -> str:
    """Return a hash that changes when any file in `source` is edited, added, renamed or removed."""
    digest = hashlib.blake2b()
    for file in walk(source) if os.path.isdir(source) else [source]:
        path = os.fspath(file)
        try:
            status = os.stat(path)
            metadata = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except OSError:
            metadata = path
        digest.update(os.fsencode(metadata))
    return digest.hexdigest()


class FileIndex:
    def __init__(self) -> None:
        self.stamps: dict[str, str] = {}  # taken before reading, so that a later edit shows
        self.images: list[str] = []
        self._others: dict[str, list[str]] = defaultdict(list)
        self._images_by_name: dict[str, list[str]] = defaultdict(list)
        self._seen: set[str] = set()

    def watch(self, source: str) -> None:
        """Record a file or folder that the index cache must check for changes."""
        if not any(is_within(source, known) for known in self.stamps):
            self.stamps[source] = stamp(source)

    def add(self, folder: str, *, images: bool = True, others: bool = True) -> None:
        self.watch(folder)
        for entry in walk(folder):
            _, stem, suffix = split_path(entry.name)
            is_image = suffix in IMAGE_SUFFIXES
            if entry.path in self._seen or not (images if is_image else others):
                continue
            self._seen.add(entry.path)
            if is_image:
                self.images.append(entry.path)
                self._images_by_name[name_key(stem)].append(entry.path)
            else:
                self._others[suffix].append(entry.path)

    def files(self, *suffixes: str) -> list[str]:
        return [file for suffix in suffixes for file in self._others.get(suffix, [])]

    def images_named(self, name: str) -> list[str]:
        """Find images by stem. If `name` has an image suffix, that suffix is preferred."""
        if exact := self._images_by_name.get(name_key(name)):
            return exact
        _, stem, suffix = split_path(name)
        found = self._images_by_name.get(name_key(stem), []) if suffix in IMAGE_SUFFIXES else []
        return [file for file in found if file.lower().endswith(suffix)] or found


def nearest(candidates: Sequence[str], source: str, written: str = "") -> str:
    """Choose among same-named files the one that the label file `source` refers to."""
    if len(candidates) == 1:
        return candidates[0]
    wanted = tuple(name_key(part) for part in written_parts(written))

    def likeness(candidate: str) -> tuple[int, ...]:
        shared_end = shared_length(name_key(candidate).split(os.sep)[-2::-1], wanted[-2::-1])
        name = name_key(os.path.basename(candidate))
        return shared_end, *proximity(candidate, source), wanted[-1:] == (name,)

    best, second, *_ = sorted(candidates, key=likeness, reverse=True)
    if likeness(best) == likeness(second):
        raise InputError(f"{source}: could mean {best} or {second}. Rename or remove one of them.")
    return best


def proximity(image: str, source: str) -> tuple[int, int, bool]:
    """Score how well an image's folder matches that of the label file or list `source`."""
    (image_folder, image_stem, _), (folder, stem, _) = split_path(image), split_path(source)
    return _folder_likeness(image_folder, folder, "" if stem == image_stem else stem)


@lru_cache(maxsize=4096)
def _folder_likeness(folder: str, other: str, hint: str) -> tuple[int, int, bool]:
    """`hint` is a name such as instances_train2017, which may hold the right folder's."""
    parts, other_parts = folder.split(os.sep), other.split(os.sep)
    common = shared_length(parts, other_parts)
    words = {*other_parts[common:], *re.split(r"[_.-]", hint)}
    is_for_images = any("image" in part.lower() for part in parts[common:])  # and not for masks
    return common, len(words & set(parts[common:])), is_for_images
