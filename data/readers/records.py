"""The output of the format readers: each image's objects, as its label file states them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from halfstep.data.readers.file_index import proximity
from halfstep.errors import InputError, bulleted


class Box(NamedTuple):
    name: str
    x0: float
    y0: float
    x1: float
    y1: float
    kind: int
    place: object  # its line, number or id in the label file


class Record(NamedTuple):
    image: str
    source: str  # the label file
    boxes: list[Box]
    stated_size: tuple[float, float] | None = None


@dataclass
class ParsedLabels:
    title: str
    place_word: str  # what a box's `place` is
    in_fractions: bool = False  # of the image's size, rather than in pixels
    records: list[Record] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # those that the files declare, in order
    roles: dict[str, str] = field(default_factory=dict)  # label file → split, where its name tells
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def collecting_problems(self) -> Iterator[None]:
        """Collect an InputError instead of raising it, so that one pass finds every problem."""
        try:
            yield
        except InputError as problem:
            self.problems.append(str(problem))

    def drop_conflicts(self) -> None:
        """Keep the nearer of two label files that claim one image, and report the other."""
        owners: dict[str, Record] = {}
        for record in self.records:
            owner = owners.setdefault(record.image, record)
            if owner is record:
                continue
            pair = (owner, record)
            owners[record.image], rival = sorted(
                pair, key=lambda each: proximity(each.image, each.source), reverse=True
            )
            self.problems.append(
                f"{rival.source}: its image is missing, or it describes {rival.image} as "
                f"{owners[record.image].source} does. Add the image, or remove one of the two."
            )
        self.records = list(owners.values())

    def raise_or_skip(self, root: str, skip_bad: bool) -> None:
        if not self.problems:
            return
        count, listing = len(self.problems), bulleted(self.problems)
        if not skip_bad:
            raise InputError(
                f"{root}: {count:,} {'problems' if count > 1 else 'problem'} to fix, or to leave "
                f"out with data.skip_bad=true:\n{listing}"
            )
        self.notes.append(f"Skipped as bad (data.skip_bad): {count:,}.\n{listing}")

    def count(self, message: str, files: list[str]) -> None:
        if files:
            self.notes.append(f"{message}: {len(files):,} (first: {files[0]}).")


def finite_number(value: object) -> float | None:
    """Parse a number, which may have a decimal comma. Return None unless it is finite."""
    if isinstance(value, str) and "," in value:
        whole, _, part = value.strip().partition(",")
        if len(part) == 3 and whole.lstrip("+-0"):  # 1,234 could be either of two numbers.
            return None
        value = f"{whole}.{part}"
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
