import math

import pytest
from torch.utils.checkpoint import checkpoint

from tests.small_models import Toy, make_updater, toy_batch
from tests.support import assert_identical, state_of


class Checkpointed(Toy):
    """Its neck holds a batch norm, and its head a dropout, in a nested checkpoint."""

    def __init__(self, reentrant):
        super().__init__(dropout=0.3)
        self.reentrant = reentrant

    def forward(self, images):
        def bottom(images):  # Flat, since a gradient's layout at the boundary changes rounding.
            return self.backbone(images).flatten(1)

        def top(features):
            return checkpoint(self.head, self.neck(features), use_reentrant=self.reentrant)

        images = images.clone().requires_grad_()  # A reentrant checkpoint needs this of an input.
        features = checkpoint(bottom, images, use_reentrant=self.reentrant)
        return checkpoint(top, features, use_reentrant=self.reentrant).float()


@pytest.mark.filterwarnings("ignore:None of the inputs")  # the inner one, in the outer's first pass
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("sam", [None, {"rho": 0.05, "adaptive": False}])
def test_checkpointing_changes_no_weight_and_no_statistic(reentrant, precision, sam):
    plain, checkpointed = (
        make_updater(model, precision=precision, steps=2, sam=sam)
        for model in (Toy(dropout=0.3), Checkpointed(reentrant))
    )
    for step, samples in enumerate([8, 3]):  # The second has a micro-batch of one sample.
        batch = toy_batch(samples, step)
        assert checkpointed.update(batch, step) == plain.update(batch, step)
    assert_identical(state_of(checkpointed), state_of(plain))
    assert checkpointed.model.neck[2].num_batches_tracked == 3


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_overflow_inside_a_checkpoint_is_rolled_back_and_named(reentrant):
    updater = make_updater(Checkpointed(reentrant), precision="fp16")
    updater.update(toy_batch(8), 0)
    before = state_of(updater)
    updater.model.neck[1].register_forward_hook(lambda _, __, output: output * math.inf)
    assert updater.update(toy_batch(8), 1).skipped_for == "the output of neck.1"
    assert_identical(state_of(updater), before)
