"""The `data` keys that every reader of folders shares."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfstep.data.image_files import Probe, probe, probe_as_version_1
from halfstep.data.readers.file_index import READER_VERSION
from halfstep.data.readers.hold_out import Candidate, hold_out, hold_out_by_position


@dataclass(frozen=True, kw_only=True)
class Options:
    val_fraction: float | None = 0.2  # None leaves a dataset without a validation split as it is
    skip_bad: bool = False
    encoding: str | None = None
    version: int = READER_VERSION

    def probe(self, file: str, decode: bool) -> Probe:
        return (probe if self.version > 1 else probe_as_version_1)(file, decode=decode)

    def hold_out(self, images: Sequence[Candidate], notes: list[str]) -> set[int]:
        """Return the indices of the images to validate on."""
        if not self.val_fraction:
            return set()
        if self.version == 1:
            return hold_out_by_position(images, self.val_fraction)
        return hold_out(images, self.val_fraction, notes)
