"""Whether an update that overflows leaves no trace."""

import copy
import math
from unittest.mock import patch

from halfstep.engine.contract import Batch, Losses
from halfstep.verification.digests import batch_digests, differing, tensors_of
from halfstep.verification.reference import Reference
from halfstep.verification.results import Check, listed
from halfstep.verification.trial import Trial, blame_attributes, blame_outside_state


def check_rollback(trial: Trial, batch: Batch, reference: Reference) -> Check:
    """Make the first update overflow, and then run it again on the same batch, as a retry does."""
    model, used, losses_of = trial.model, copy.deepcopy(batch), trial.model.losses

    def overflowing(part: Batch) -> Losses:
        losses = losses_of(part)
        return losses._replace(sums={name: each * math.inf for name, each in losses.sums.items()})

    tensors, attributes = tensors_of(model), trial.attributes()
    with patch.object(model, "losses", overflowing):
        trial.updater.update(used, 0)
    traces, changed = (
        differing(tensors, tensors_of(model)),
        differing(attributes, trial.attributes()),
    )
    if weights := [name for name, _ in model.named_parameters() if name in traces]:
        return Check(
            "FAIL",
            f"A skipped update changed {listed(weights)}.",
            "a layer changes a weight in its forward pass, and only buffers are rolled back.",
            "compute with a changed copy of the weight, or change it in after_update.",
        )
    if traces:
        return blame_attributes(f"A skipped update changed {listed(traces)}.", changed or traces)

    trial.update(used, 0)
    if not (wrong := differing(reference.first_state, trial.state())):
        return Check("pass", "An injected overflow leaves no trace, and its retry is exact.")
    finding = f"The retry after an injected overflow gives another {listed(wrong)}."
    if written := differing(batch_digests(batch), batch_digests(used)):
        return Check(
            "FAIL",
            finding,
            f"the model changes the batch's {listed(written)} in place, and a retry sees that.",
            "compute on a copy: write x = x / 255 in place of x /= 255.",
        )
    return blame_attributes(finding, changed) if changed else blame_outside_state(finding)
