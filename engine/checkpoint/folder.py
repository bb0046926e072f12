"""A run's `checkpoints/` folder: writing, pruning and finding the newest intact file."""

import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from halfstep.engine.checkpoint.format import (
    Checkpoint,
    DamagedFileError,
    best_min_score,
    read_checkpoint,
)
from halfstep.errors import InputError, bulleted
from halfstep.files import PARTIAL_SUFFIX, atomic_write

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path

    @property
    def last(self) -> Path:
        return self.path / "last.pt"

    @property
    def best(self) -> Path:
        return self.path / "best.pt"

    @property
    def marker(self) -> Path:
        """An empty file that the first save leaves outside the folder, so that it outlives it."""
        return self.path.with_name(".saved")

    def numbered(self, step: int) -> Path:
        return self.path / f"step-{step}.pt"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([1-9]\d*)\.pt", file.name) for file in self.path.glob("*.pt"))
        return sorted(int(name[1]) for name in names if name)

    def files(self) -> list[Path]:
        numbered = [self.numbered(step) for step in reversed(self.steps())]
        return [file for file in (self.last, *numbered, self.best) if file.is_file()]

    def write(self, checkpoint: Checkpoint, targets: Sequence[Path]) -> None:
        """Save to every target. They are copies, not links, so damage to one spares the others."""
        self.path.mkdir(exist_ok=True)
        first, *others = targets
        with atomic_write(first) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
        self.marker.touch()
        for target in others:
            with atomic_write(target) as partial:
                shutil.copyfile(first, partial)

    def prune(self, step: int, keep: int) -> None:
        """Keep the newest `keep` files up to `step`. Any later file is damaged, and is ignored."""
        earlier = [each for each in self.steps() if each <= step]
        for each in earlier[: max(0, len(earlier) - keep)]:
            self.numbered(each).unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        for file in self.path.glob(f"*.pt{PARTIAL_SUFFIX}"):
            file.unlink()

    def read_newest(self) -> tuple[Path, Checkpoint] | None:
        """Read the newest intact checkpoint, warning of damaged ones. None if there is no file."""
        newest: tuple[Path, Checkpoint] | None = None
        damage = []
        for file in self.files():
            if newest and self._stated_step(file) <= newest[1]["step"]:
                continue
            try:
                newest = file, read_checkpoint(file)
            except DamagedFileError as error:
                damage.append(str(error))
        if damage and not newest:
            raise InputError(
                f"Every checkpoint of this run is damaged:\n{bulleted(damage)}\n"
                "Restore one from a backup, or start again with a new run_dir."
            )
        if damage and newest:
            log.warning(f"{' '.join(damage)} Falling back to {newest[0].name}.")
        return newest

    def read_best(self) -> tuple[int | None, dict[str, float]]:
        """Return the step and the scores that best.pt holds, without reading its tensors."""
        try:
            checkpoint = read_checkpoint(self.best, verify=False)
        except InputError:
            return None, {}
        return checkpoint["step"], checkpoint["progress"]["metrics"]

    def read_min_score(self) -> float | None:
        """What `min_score=best` means for this run, found without reading any tensors."""
        for file in (self.best, self.last):
            with suppress(InputError):
                return best_min_score(read_checkpoint(file, verify=False))
        return None

    def _stated_step(self, file: Path) -> int:
        """Find a checkpoint's step without reading or verifying its tensors."""
        if file not in (self.last, self.best):
            return int(file.stem.removeprefix("step-"))
        with suppress(InputError):
            return int(read_checkpoint(file, verify=False)["step"])
        return 0
