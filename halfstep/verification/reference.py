"""The unbroken run that the other trials must equal, and whether its frozen weights stay put."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from unittest.mock import patch

from torch import Tensor

from halfstep.engine.contract import Batch
from halfstep.errors import RunError
from halfstep.verification.digests import Digests, differing, digests, plain_attributes
from halfstep.verification.results import Check, listed
from halfstep.verification.trial import UPDATES, Trial


@dataclass(frozen=True)
class Reference:
    checkpoint: io.BytesIO  # after the first update
    first_state: Digests
    first_attributes: Digests
    last_state: Digests
    counters: dict[str, int]  # integer attributes that move, as they would be at the run's end
    freezing: Check


def run_reference(trial: Trial, batches: Sequence[Batch]) -> Reference:
    watch = _FrozenWatch(trial)
    causes = [watch.update(batches[0], 0)]
    first, integers = (trial.save(1), trial.state(), trial.attributes()), _integers(trial)
    causes += [watch.update(batches[step], step) for step in range(1, UPDATES)]
    if all(causes):
        raise RunError(
            f"Nothing can be verified, since every update is skipped. Values first go non-finite "
            f"in {causes[0]}. If precision=fp32 mends that, set precision.keep_fp32."
        )
    counters = {
        name: value + (value - integers[name]) * trial.plan.total_steps // (UPDATES - 1)
        for name, value in _integers(trial).items()
        if integers.get(name, value) != value
    }
    return Reference(*first, trial.state(), counters, watch.result())


def _integers(trial: Trial) -> dict[str, int]:
    return {name: value for name, value in plain_attributes(trial.model) if type(value) is int}


@dataclass
class _FrozenWatch:
    """Watches what the freeze keys hold, and weights whose `requires_grad` the model turned off.

    `after_update` may move the latter, as it does a momentum encoder.
    """

    trial: Trial
    watched: set[str] = field(default_factory=set)
    moved_by_forward: set[str] = field(default_factory=set)
    moved_afterwards: set[str] = field(default_factory=set)

    def update(self, batch: Batch, step: int) -> str | None:
        """Run an update, and return why it was skipped, if it was."""
        model, freezer = self.trial.model, self.trial.updater.freezer
        scheduled = freezer.frozen_weights(step) | {
            name
            for path, norm in freezer.frozen_norms(step).items()
            for name, _ in norm.named_buffers(path, recurse=False)
        }
        frozen = scheduled | (dict(model.named_parameters()).keys() - freezer.unfreezes.keys())
        before, after_update = self._digests(frozen), model.after_update

        def look_first(carried: list[Tensor]) -> None:
            self.moved_by_forward.update(differing(before, self._digests(frozen)))
            after_update(carried)

        with patch.object(model, "after_update", look_first):
            outcome = self.trial.update(batch, step)
        moved = set(differing(before, self._digests(frozen)))
        self.moved_afterwards |= moved & scheduled
        self.watched |= frozen - moved
        return outcome.skipped_for

    def result(self) -> Check:
        if moved := sorted(self.moved_by_forward):
            return Check(
                "FAIL",
                f"Frozen tensors changed: {listed(moved)}.",
                "the forward pass writes to them, or puts a frozen layer back in training mode.",
                "leave weights and train() alone in forward and losses.",
            )
        if moved := sorted(self.moved_afterwards):
            return Check(
                "FAIL",
                f"Frozen tensors changed: {listed(moved)}.",
                "after_update writes to them.",
                "have it pass over the weights whose requires_grad is off.",
            )
        if not self.watched:
            return Check("skip", "Nothing is frozen.")
        return Check(
            "pass", f"{len(self.watched):,} frozen tensors stay put. {self._note()}".strip()
        )

    def _note(self) -> str:
        """Point out a well-known surprise, which some recipes intend."""
        by_hand = self.watched - self.trial.updater.freezer.unfreezes.keys()
        live = [
            path
            for path, module in self.trial.model.named_modules()
            if getattr(module, "track_running_stats", False)
            and module.training
            and f"{path}.weight" in by_hand
        ]
        if not live:
            return ""
        return f"The statistics of {listed(live)} still move; freeze= would hold them too."

    def _digests(self, names: set[str]) -> Digests:
        model = self.trial.model
        tensors = (*model.named_parameters(), *model.named_buffers())
        return digests((name, tensor) for name, tensor in tensors if name in names)
