"""Deciding when to save a checkpoint, and writing it in the background from a copy."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halfstep.engine.checkpoint.folder import CheckpointFolder
from halfstep.engine.checkpoint.format import FORMAT, Checkpoint
from halfstep.engine.progress import Progress
from halfstep.errors import RunError, first_line, remedy_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavePolicy:
    enabled: bool = True
    step_intervals: tuple[int, ...] = ()
    every_seconds: float | None = None
    keep: int = 2
    keep_best: bool = True


class CheckpointSaver:
    def __init__(
        self,
        folder: CheckpointFolder,
        policy: SavePolicy,
        progress: Progress,
        collect_state: Callable[[], dict[str, Any]],
    ) -> None:
        self._folder, self._policy = folder, policy
        self._progress = progress
        self._collect_state = collect_state
        self._copies: dict[tuple[Any, ...], Tensor] = {}
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[BaseException | None] | None = None
        self._last_position, self._last_time = self._position(), time.monotonic()
        if policy.enabled:
            folder.remove_partial_files()

    def save_if_due(self) -> None:
        """Start a save if one is due. It blocks only to copy the state and for the last save."""
        policy, step = self._policy, self._progress.step
        if not policy.enabled or step == 0 or self._position() == self._last_position:
            return
        is_due = any(step % interval == 0 for interval in policy.step_intervals) or (
            policy.every_seconds and time.monotonic() - self._last_time >= policy.every_seconds
        )
        if is_due or self._is_best():
            self.fail_if_deleted()
            self._start_saving(numbered=bool(is_due))

    def save_or_fail(self) -> None:
        if failure := self.save_if_possible():
            raise RunError(
                f"The final save failed ({first_line(failure)}), so the work since the last "
                f"checkpoint is lost. {remedy_for(failure, self._folder.path)}"
            )

    def save_if_possible(self, *, numbered: bool = True) -> BaseException | None:
        """Save now and wait for the write. Returns the error if it failed, and otherwise None."""
        if not self._policy.enabled or self._progress.step == 0:
            return None
        self.wait()
        was_best = self._is_best()
        self._start_saving(numbered=numbered)
        if (failure := self.wait()) and was_best and not self._is_best():
            return self.save_if_possible(numbered=numbered)  # Perhaps only best.pt is at fault.
        return failure

    def wait(self) -> BaseException | None:
        """Wait for the write in progress, after which the best step is the one in best.pt."""
        writing, self._writing = self._writing, None
        if writing is None:
            return None
        failure, progress = writing.result(), self._progress
        if (
            self._policy.keep_best
            and progress.best_step
            and (failure or not self._folder.best.exists())
        ):
            step, metrics = self._folder.read_best()
            if step != progress.best_step:
                held = f"holds step {step:,}" if step else "is missing"
                log.warning(
                    f"best.pt {held}, so step {progress.best_step:,} is no longer the best."
                )
                progress.best_step, progress.best_metrics = step, metrics
        return failure

    def fail_if_deleted(self) -> None:
        """Stop a run whose folder is gone, with its logs and its lock. A failing run is saved."""
        run = self._folder.path.parent
        if self._policy.enabled and not run.exists():
            with suppress(OSError):
                run.mkdir(parents=True)
            self._progress.forget_best()
            raise RunError(
                f"{run} was deleted or moved while training, with its logs and checkpoints. The "
                f"run stops at step {self._progress.step:,}, and is saved there anew if it can be."
            )

    def _position(self) -> tuple[int, int | None]:
        """Identify the state to save, which changes with each update and each evaluation."""
        return self._progress.step, self._progress.evaluated_step

    def _is_best(self) -> bool:
        return self._policy.keep_best and self._progress.best_step == self._progress.step

    def _start_saving(self, *, numbered: bool) -> None:
        self.wait()  # The previous save must finish first, since its CPU copies are reused.
        folder, step = self._folder, self._progress.step
        # best.pt is written first, so that after a crash last.pt never names a missing best step.
        targets = [folder.best, folder.last] if self._is_best() else [folder.last]
        if numbered and self._policy.keep:
            targets.append(folder.numbered(step))
        state = {"format": FORMAT, "step": step, "progress": self._progress.state_dict()}
        checkpoint = self._copy(state | self._collect_state(), ())
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._last_position = self._position()
        if numbered:
            self._last_time = time.monotonic()
        self._writing = self._writer.submit(self._write, checkpoint, targets)

    def _copy(self, value: Any, path: tuple[Any, ...]) -> Any:
        """Copy tensors to the CPU, reusing the last save's memory, which is much faster."""
        if isinstance(value, dict):
            return {key: self._copy(each, (*path, key)) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._copy(each, (*path, at)) for at, each in enumerate(value))
        if not isinstance(value, Tensor):
            return value
        earlier = self._copies.get(path)  # An optimizer's state may have changed its shape.
        if earlier is None or (earlier.shape, earlier.dtype) != (value.shape, value.dtype):
            self._copies[path] = torch.empty_like(value, device="cpu", pin_memory=value.is_cuda)
        return self._copies[path].copy_(value, non_blocking=True)

    def _write(self, checkpoint: Checkpoint, targets: list[Path]) -> BaseException | None:
        step = checkpoint["step"]
        try:
            self._folder.write(checkpoint, targets)
            self._folder.prune(step, self._policy.keep)
        except (OSError, RuntimeError) as error:
            # When a write fails, torch.save raises a RuntimeError that hides the real OSError.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            log.warning(
                f"Step {step:,} could not be saved ({first_line(cause)}). Older checkpoints are "
                "kept."
            )
            return cause
        log.debug(f"Saved step {step:,} as {', '.join(target.name for target in targets)}.")
        return None
