"""`weights=imagenet` and `weights=coco`: which published file each model gets."""

import os

from halfstep.config.models import OnBackbone
from halfstep.config.resolve import model_defaults
from halfstep.config.schema import TrainConfig
from halfstep.config.validation import with_values
from halfstep.errors import InputError
from halfstep.models.backbones.base import TIMM_PREFIX
from halfstep.models.backbones.resnet import RESNETS

IMAGENET, COCO = "imagenet", "coco"
DEFAULT_MODEL = "yolov3"  # as in conf/config.yaml
# By model: the address, and the start of the file's SHA-256.
COCO_FILES = {
    "yolov3": "https://data.pjreddie.com/files/yolov3.weights"
    "#sha256=523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793",
    "yolov3_spp": "https://data.pjreddie.com/files/yolov3-spp.weights"
    "#sha256=87a1e8c85c763316f34e428f2295e1db9ed4abcec59dd9544f",
    "yolov3_tiny": "https://data.pjreddie.com/files/yolov3-tiny.weights"
    "#sha256=dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4d",
    "faster_rcnn": "https://download.pytorch.org/models/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth"
    "#sha256=258fb6c6",
}
# timm's versions of the models' own backbones. Its weights fit only those.
_TIMM_VERSIONS = {
    "yolov3": "timm:darknet53",
    "yolov3_spp": "timm:darknet53",
    "mobilenet_v1": "timm:mobilenetv1_100",
}
_LIGHT_START = "model.backbone=timm:resnet18 weights=imagenet"
_FEW_IMAGES = 5_000


def is_published_name(source: str) -> bool:
    """A file or folder of the same name wins."""
    return source in (IMAGENET, COCO) and not os.path.lexists(source)


def published_source(config: TrainConfig, name: str) -> tuple[TrainConfig, str]:
    """Return where the named weights are, and the config with the backbone that they are for."""
    return (config, _on_coco(config)) if name == COCO else _on_imagenet(config)


def pretraining_hint(config: TrainConfig, images: int) -> list[str]:
    """The keys that would give pretrained weights to a built-in model that needs them."""
    model = config.model
    if config.data.is_generated or images >= _FEW_IMAGES:
        return []
    if model.name == "darknet":
        keys = f"weights=FILE for this cfg, or in its place: model=yolov3 {_LIGHT_START}"
    elif not isinstance(model, OnBackbone):
        return []
    elif (model.backbone in RESNETS and (model.width, model.stem) == (64, "standard")) or (
        model.backbone and model.backbone.startswith(TIMM_PREFIX) and _hub_id(model.backbone)
    ):
        keys = "weights=imagenet"
    else:
        keys = _LIGHT_START
    return [
        f"{images:,} images are few to learn from scratch. Pretrained weights do better: {keys}"
    ]


def _on_coco(config: TrainConfig) -> str:
    name, backbone = config.model.name, getattr(config.model, "backbone", None)
    if name not in COCO_FILES:
        raise InputError(
            f"weights=coco: is published for model={', '.join(COCO_FILES)}, not for {name}. Choose "
            "one of them, or weights=imagenet."
        )
    if backbone and (name, backbone) != ("faster_rcnn", "resnet50"):
        raise InputError(
            f"weights=coco: is not published for model.backbone={backbone}. Leave that key out, or "
            "give weights=imagenet."
        )
    return COCO_FILES[name]


def _on_imagenet(config: TrainConfig) -> tuple[TrainConfig, str]:
    model = config.model
    if not isinstance(model, OnBackbone):
        raise InputError(
            f"weights=imagenet: model={model.name} has no model.backbone to look up. Name a file, "
            "or a repository such as hf:timm/resnet18.a1_in1k."
        )
    usual = model_defaults(config).backbone or model.name
    backbone = model.backbone or _TIMM_VERSIONS.get(usual, usual)
    is_in_timm = backbone in RESNETS or backbone.startswith(TIMM_PREFIX)
    if not (is_in_timm and (repository := _hub_id(backbone))):
        raise InputError(
            f"weights=imagenet: none are published for {backbone}. Choose another backbone, such "
            f"as model.backbone={_TIMM_VERSIONS.get(backbone, 'timm:resnet18')}"
        )
    return with_values(config, {"model.backbone": backbone}), f"hf:{repository}"


def _hub_id(backbone: str) -> str | None:
    from halfstep.models.backbones.timm_backbone import pretrained_cfg  # a slow import

    repository: str | None = pretrained_cfg(backbone.removeprefix(TIMM_PREFIX)).hf_hub_id
    return repository
