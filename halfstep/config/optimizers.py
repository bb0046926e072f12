"""The `optimizer` and `schedule` keys."""

from typing import Literal, Self

from pydantic import Field, model_validator

from halfstep.config.section import (
    BelowOne,
    CountOrZero,
    Fraction,
    Limit,
    NonNegative,
    Positive,
    Section,
    SmallCount,
)


class OptimizerSettings(Section):
    name: Literal["sgd", "adamw", "sam", "asam"]
    """Set by the group."""
    base: Literal["sgd", "adamw"] | None = None
    """SAM: the optimizer that takes the step. Null: the model's own."""
    rho: NonNegative = 0.05
    """SAM: the radius of the weight perturbation."""
    perturb: Literal["batch", "micro_batch"] = "batch"
    """SAM: perturb once per batch, or once per micro_batch (the paper's m-sharpness)."""
    perturbations: SmallCount | None = None
    """SAM: perturbations per update. Null: 1, or one per micro-batch at the start of the run."""
    lr: Positive | None = None
    """The peak learning rate. Null: the one that model.lr gives for this optimizer."""
    weight_decay: NonNegative | None = None
    """Weight decay, which spares biases and norm weights. Null: 0.0005 for SGD, 0.05 for AdamW."""
    momentum: BelowOne = 0.9
    """SGD's momentum, and AdamW's first beta."""
    nesterov: bool = True
    """SGD: use Nesterov momentum."""
    beta2: BelowOne = 0.99
    """AdamW's second beta."""
    clip_norm: Limit | None = 10
    """Clip the gradient to this norm. Null: no clipping."""

    @property
    def is_sam(self) -> bool:
        return self.name in ("sam", "asam")

    @model_validator(mode="after")
    def _sam_keys_need_sam(self) -> Self:
        has_other_base = self.base not in (None, self.name)
        if not self.is_sam and (has_other_base or (self.rho, self.perturb) != (0.05, "batch")):
            raise ValueError("optimizer.base, rho and perturb need optimizer=sam or optimizer=asam")
        return self


class ScheduleSettings(Section):
    name: Literal["cosine", "linear", "step", "constant"]
    """Set by the group."""
    warmup_steps: CountOrZero | None = None
    """The length of the linear warm-up. Null: a twentieth of the run, up to 1,000."""
    final_factor: Fraction = 0.01
    """cosine and linear: the final learning rate, as a fraction of the peak."""
    milestones: list[Fraction] = Field(default=[0.8, 0.9])
    """step: when the learning rate drops, as fractions of the run."""
    gamma: Fraction = 0.1
    """step: each drop multiplies the learning rate by this."""
