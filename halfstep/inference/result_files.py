"""Files of results that grow row by row, so that a long video needs no more memory."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from halfstep.files import atomic_write


class JsonRows:
    """Writes the items of a JSON list, one a line, without its brackets."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.count = file, 0

    def add(self, row: dict[str, Any]) -> None:
        self._file.write(f"{',' if self.count else ''}\n  {json.dumps(row, ensure_ascii=False)}")
        self.count += 1


@contextmanager
def text_file(target: Path) -> Iterator[IO[str]]:
    with (
        atomic_write(target) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        yield file


@contextmanager
def json_list(target: Path) -> Iterator[JsonRows]:
    with text_file(target) as file:
        file.write("[")
        yield JsonRows(file)
        file.write("\n]\n")


@contextmanager
def npy_rows(target: Path) -> Iterator[Callable[[NDArray[np.float32]], None]]:
    """Yield a function that adds a row to a two-dimensional float32 array."""
    with atomic_write(target) as partial, partial.open("wb") as file:
        rows = columns = 0

        def write_header() -> None:  # NumPy pads it, so that its length never changes.
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, columns)}
            np.lib.format.write_array_header_1_0(file, header)

        def add(row: NDArray[np.float32]) -> None:
            nonlocal rows, columns
            rows, columns = rows + 1, len(row)
            file.write(row.astype("<f4").tobytes())

        write_header()
        yield add
        file.seek(0)
        write_header()
