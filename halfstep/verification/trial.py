"""A few updates of a run, by the engine that `train` uses, with nothing written to disk."""

import copy
import io
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halfstep.engine.checkpoint.format import Checkpoint
from halfstep.engine.contract import Batch, Model
from halfstep.engine.update import Outcome
from halfstep.training.builders import build_plan, build_updater
from halfstep.training.setup import RunSetup
from halfstep.verification.digests import Digests, digests, plain_attributes, tensors_of
from halfstep.verification.results import Check, listed

UPDATES = 3  # A resumed trial takes over after the first.


class Trial:
    def __init__(self, setup: RunSetup, model: Model, resumed: Checkpoint | None = None) -> None:
        plan = build_plan(setup.config, setup.order)
        self.plan = replace(plan, total_steps=max(plan.total_steps, UPDATES))
        self._setup, self.model = setup, model
        self.updater = build_updater(setup.config, model, self.plan, resumed)
        self.updater.freezer.announces = False

    def update(self, batch: Batch, step: int) -> Outcome:
        """Train on a copy of the batch, which other trials will need as it is."""
        return self.updater.update(copy.deepcopy(batch), step)

    def state(self) -> Digests:
        """Cover the model and the optimizer, from which the rest of a checkpoint follows."""
        moments = self.updater.optimizer.state_dict().items()
        named = ((f"the optimizer's state for {name}", each) for name, each in moments)
        return tensors_of(self.model) | digests(named)

    def attributes(self) -> Digests:
        return digests(plain_attributes(self.model))

    def save(self, step: int) -> io.BytesIO:
        """Return a checkpoint's file, less what only a run folder needs."""
        checkpoint = {
            "step": step,
            "config": self._setup.config.to_saved_tree(),
            "data": self._setup.metadata,
            "releases": self.updater.freezer.unfreeze_steps(),
            **{name: part.state_dict() for name, part in self.updater.stateful().items()},
        }
        torch.save(tree_map_only(Tensor, Tensor.cpu, checkpoint), file := io.BytesIO())
        file.seek(0)
        return file


def blame_attributes(finding: str, names: list[str]) -> Check:
    return Check(
        "FAIL",
        finding,
        f"state is kept in a plain attribute, which is neither rolled back nor saved: "
        f"{listed(names)}.",
        "keep it in a persistent buffer, made with register_buffer. Draw random numbers from the "
        "global generators, which are seeded for each step.",
    )


def blame_outside_state(finding: str) -> Check:
    return Check(
        "FAIL",
        finding,
        "the model, the loss, the optimizer or the schedule keeps state in a global, a class or a "
        "closure, or runs a kernel that is not deterministic.",
        "keep state in the model's buffers or the optimizer's `state`, and draw from the global "
        "generators.",
    )
