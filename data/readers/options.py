"""The `data` keys that every reader of folders shares."""

from dataclasses import dataclass

from halfstep.data.image_files import Probe, probe, probe_as_version_1
from halfstep.data.readers.file_index import READER_VERSION


@dataclass(frozen=True, kw_only=True)
class Options:
    val_fraction: float | None = 0.2  # None leaves a dataset without a validation split as it is
    skip_bad: bool = False
    encoding: str | None = None
    version: int = READER_VERSION

    def probe(self, file: str, decode: bool) -> Probe:
        return (probe if self.version > 1 else probe_as_version_1)(file, decode=decode)
