"""The keys of `halfstep train`. A key added later needs a default, for older checkpoints."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, model_validator

from halfstep.config.datasets import DataSettings
from halfstep.config.models import BUILT_IN_MODELS, ModelSettings
from halfstep.config.section import (
    BelowOne,
    Count,
    CountOrZero,
    Device,
    Fraction,
    ImageSize,
    NonNegative,
    Positive,
    Section,
    Text,
)

PrecisionChoice = Literal["auto", "fp32", "fp16", "bf16"]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Patterns = Annotated[list[Text], BeforeValidator(_listed)]


class LossScaleSettings(Section):
    initial: Positive = 1024
    """fp16: the first loss scale."""
    floor: Positive = 0.0625
    """fp16: an overflow is retried at half the scale, down to this."""
    growth_interval: Count = 500
    """fp16: the scale doubles after this many updates without an overflow."""


class PrecisionSettings(Section):
    name: PrecisionChoice
    """Set by the group."""
    keep_fp32: Patterns = Field(default_factory=list)
    """[...]: parts, name patterns or layer ranges to run in fp32. `halfstep audit` finds them."""
    tf32: bool = False
    """Run a GPU's fp32 convolutions in TF32, which is faster and coarser. Not with keep_fp32."""
    loss_scale: LossScaleSettings = LossScaleSettings()


class AccumulationSettings(Section):
    steps: Count | None = 1
    """The micro-batches that each process splits its share of a batch into."""
    auto: bool = False
    """Split further when memory runs out."""


class FreezeStage(Section):
    parts: Annotated[Patterns, Field(min_length=1)]
    until_epoch: NonNegative | None = None
    lr_factor: Positive | None = None


class FreezeSettings(Section):
    name: Literal["none", "backbone", "gradual"]
    """Set by the group."""
    until_epoch: NonNegative | None = None
    """Epochs until all is released. Null: never for backbone, half the run for gradual."""
    stages: list[FreezeStage] = Field(default_factory=list)
    """[{parts: [...], until_epoch: N, lr_factor: X}, ...]: parts, name patterns or layer ranges."""
    lr_factor: Positive = 1
    """Released weights learn at this multiple of the rate."""
    warmup_steps: CountOrZero | None = None
    """Released weights warm up for this long. Null: as the schedule does, up to 100."""

    @model_validator(mode="after")
    def _has_something_to_release(self) -> Self:
        if self.name == "none" and self.until_epoch is not None:
            raise ValueError(
                "freeze.until_epoch needs freeze=backbone or freeze=gradual; each of freeze.stages "
                "takes its own until_epoch"
            )
        return self


class CheckpointSettings(Section):
    enabled: bool = True
    """Write checkpoints."""
    every_steps: Count | None = None
    """Save every this many steps."""
    every_epochs: Count | Literal["auto"] | None = None
    """Save every this many epochs. auto: at each evaluation."""
    every_minutes: Positive | None = None
    """Save when this long has passed since the last save."""
    keep: CountOrZero = 2
    """The step-N.pt files to keep, beside last.pt."""
    keep_best: bool = True
    """Keep the best-scoring checkpoint as best.pt."""


class OptimizerSettings(Section):
    name: Literal["sgd", "adamw", "sam", "asam"]
    """Set by the group."""
    base: Literal["sgd", "adamw"] | None = None
    """SAM: the optimizer that takes the step. Null: the model's own."""
    rho: NonNegative = 0.05
    """SAM: the length of the step uphill."""
    perturb: Literal["batch", "micro_batch"] = "batch"
    """SAM: step uphill once a batch, or once a micro-batch (the paper's m-sharpness)."""
    perturbations: Count | None = None
    """SAM: steps uphill an update. Null: 1, or the micro-batches at the run's start."""
    lr: Positive | None = None
    """The peak learning rate. Null: the model's, for this base optimizer."""
    weight_decay: NonNegative | None = None
    """Applied to kernels, not to biases or norm weights. Null: 0.0005 for SGD, 0.05 for AdamW."""
    momentum: BelowOne = 0.9
    """SGD's momentum, and AdamW's first beta."""
    nesterov: bool = True
    """SGD: use Nesterov momentum."""
    beta2: BelowOne = 0.99
    """AdamW's second beta."""
    clip_norm: Positive | None = 10
    """Clip the gradient to this norm. Null: no clipping."""

    @property
    def is_sam(self) -> bool:
        return self.name in ("sam", "asam")

    @model_validator(mode="after")
    def _sam_keys_need_sam(self) -> Self:
        are_sam_keys_set = self.base not in (None, self.name) or (self.rho, self.perturb) != (
            0.05,
            "batch",
        )
        if are_sam_keys_set and not self.is_sam:
            raise ValueError("optimizer.base, rho and perturb need optimizer=sam or optimizer=asam")
        return self


class ScheduleSettings(Section):
    name: Literal["cosine", "linear", "step", "constant"]
    """Set by the group."""
    warmup_steps: CountOrZero | None = None
    """The linear warm-up. Null: a twentieth of the run, up to 1,000."""
    final_factor: Fraction = 0.01
    """cosine, linear: the share of the peak rate at the end."""
    milestones: list[Fraction] = Field(default=[0.8, 0.9])
    """step: the shares of the run at which the rate drops."""
    gamma: Fraction = 0.1
    """step: the factor of each drop."""


class EmaSettings(Section):
    enabled: bool = True
    """Keep a moving average of the weights, and evaluate and predict with it."""
    horizon_steps: Count | None = None
    """The average's span, 1 / (1 - decay). Null: a twentieth of the run, up to 10,000."""


class TrainConfig(Section):
    model: ModelSettings
    data: DataSettings
    precision: PrecisionSettings
    accumulation: AccumulationSettings
    freeze: FreezeSettings
    checkpoint: CheckpointSettings
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    ema: EmaSettings = EmaSettings()

    epochs: Count | None = None
    """Passes over the training data. Null: the model's."""
    batch_size: Count | None = None
    """Images per update, over all processes. Null: the model's, and more for a large dataset."""
    image_size: ImageSize | None = None
    """The longest side, in pixels. Null: the model's."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order and every random draw."""
    weights: Text | None = None
    """Start from a run, a checkpoint, a darknet, safetensors or torch file, or hf:OWNER/NAME."""
    weights_part: Text | None = None
    """Fill only this part from `weights`, such as backbone. Null: all that fits."""
    resume: Text | None = None
    """Continue a run folder or a checkpoint. auto: continue run_dir if it holds a run."""
    run_dir: Text | None = None
    """The run's folder. Null: a new one under outputs/."""
    stop_after: Count | None = None
    """Save and stop at this step. The schedule is unchanged."""
    evaluate_every_epochs: Count | None = None
    """Null: about twenty times a run, and at least every 1,000 steps or every epoch."""
    evaluate_at_start: bool = False
    """Also evaluate before the first update."""
    log_every_steps: Count | None = None
    """Null: about a thousand times a run, and at least every 50 steps."""
    device: Device = "auto"
    """auto, cpu, cuda or cuda:N."""
    devices: Count = 1
    """The processes to start on this machine, one a GPU. They share each batch."""
    workers: CountOrZero | None = None
    """Processes that build batches. Null: up to 8 for a GPU, none for a CPU."""
    compile: Literal["auto", "reduce-overhead"] | bool = "auto"
    """true, false, reduce-overhead (CUDA graphs), or auto: on a GPU, from 20,000 steps."""
    plots: bool = True
    """Draw plots/ and report.html when the run ends."""
    profile: bool = False
    """Report where the time goes, and write trace.json. Slows a GPU run."""
    deterministic: bool = False
    """Use only deterministic CUDA kernels, which a bit-exact resume needs there."""
    experiment: Text | None = None
    """Set by the group."""

    @model_validator(mode="before")
    @classmethod
    def _data_suits_the_model(cls, tree: Any) -> Any:
        with suppress(KeyError, TypeError):
            model, data = tree["model"]["name"], tree["data"]["name"]
            if model in BUILT_IN_MODELS and (model in ("classifier", "moco")) == (
                data == "detection"
            ):
                raise ValueError(f"data={data} does not suit model={model}. Leave data= out")
        return tree

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        saving = self.checkpoint
        if not saving.enabled and self.stop_after:
            raise ValueError(
                "stop_after would lose the run, since checkpoint=none writes nothing. Drop one"
            )
        if self.weights_part and not self.weights:
            raise ValueError("weights_part needs weights=")
        return self


def as_yaml(tree: dict[str, Any]) -> str:
    """With each group's name first."""
    named = {
        key: {"name": each["name"]} | each
        for key, each in tree.items()
        if isinstance(each, dict) and "name" in each
    }
    return yaml.safe_dump(
        tree | named, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )
