"""What both versions are asked to do, through nothing but the release's public interface.

The release imports this module too, so it must not import today's test helpers.
"""

import inspect
import io
import json
import runpy
import shutil
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import yaml

import halfstep

# Each run has two epochs of two steps, and is stopped after the first step of the second epoch.
STOP_STEP, LAST_STEP = 3, 4
SHORT = ("epochs=2", "batch_size=4", "device=cpu", "plots=false", "checkpoint.keep=0")
_GENERATED = ("data.generated.train_images=7", "data.generated.val_images=4")
# The built-in detectors have no key that narrows them, so they save as little as they can.
_DETECTOR = (
    *(*_GENERATED, "image_size=64", "optimizer=sgd", "ema.enabled=false"),
    *("checkpoint.keep_best=false", "checkpoint.every_epochs=null"),
)
_ENCODER = ("model.width=4", "image_size=16")
_DARKNET = ("model=darknet", "model.cfg=inputs/net.cfg")
_LATE_UNFREEZE = ("freeze=backbone", "freeze.until_epoch=1.5")
RUNS = {
    "yolo": ("model=yolov3_tiny", *_DETECTOR, "freeze=backbone"),
    "darknet": (*_DARKNET, *_GENERATED, "precision=fp16", "accumulation=x2", *_LATE_UNFREEZE),
    "ssd": ("model=ssd", *_DETECTOR, "schedule=step"),
    "faster_rcnn": (
        *("model=faster_rcnn", *_DETECTOR, "model.width=4", "model.sampled_rois=4"),
        *("model.train_proposals=8", "model.test_proposals=8"),
    ),
    "moco": ("model=moco", *_GENERATED, *_ENCODER, "model.queue_size=6"),
    "classifier": (
        *("model=classifier", *_GENERATED, *_ENCODER),
        *("precision=fp16", "optimizer=sam", "freeze=gradual"),
    ),
    "own_model": ("model=mine", *_GENERATED, "image_size=16", "model.channels=6"),
    "experiment": ("experiment=linear_probe", *_GENERATED, *_ENCODER, "optimizer.lr=0.1"),
    "held_out_boxes": (*_DARKNET, "data.root=inputs/unsplit_boxes"),
    "held_out_classes": ("model=classifier", *_ENCODER, "data.root=inputs/unsplit_classes"),
}
SCORED_RUNS = [name for name in RUNS if not name.startswith("held_out")]
EXPORTED_RUNS = ["darknet", "classifier"]
SWEEP = ("train", "-m", "model=classifier", *_GENERATED, *_ENCODER, *SHORT, "seed=0,1")

_BOXES, _CLASSES = "data.root=inputs/boxes", "data.root=inputs/classes"
_SMALLEST = ("model=classifier", "model.width=1", _CLASSES)
# The choices whose resolved configs are compared. Each model, experiment and option has a row.
RECIPES = [
    *((f"model={name}", _BOXES) for name in ("yolov3", "yolov3_spp", "yolov3_tiny")),
    *((f"model={name}", _BOXES) for name in ("ssd", "faster_rcnn")),
    (*_DARKNET, _BOXES, "data=detection"),
    ("model=classifier", _CLASSES, "data=images"),
    ("model=moco", _CLASSES),
    ("model=mine", _CLASSES),
    *((f"model={name}", *_GENERATED) for name in ("yolov3_tiny", "ssd", "faster_rcnn")),
    *((f"model={name}", *_GENERATED) for name in ("classifier", "moco")),
    ("experiment=faster_rcnn_coco", _BOXES, "weights=null"),  # Its weights need a download.
    ("experiment=linear_probe", _CLASSES, "weights=inputs/moco.safetensors"),
    ("experiment=moco_cifar10",),
    ("experiment=moco_imagenet", _CLASSES),
    ("experiment=sam_wrn16_8",),
    ("experiment=ssd_voc", _BOXES),
    ("experiment=yolov3_long", _BOXES),
    *(
        ("model=classifier", "model.width=1", f"data={name}")
        for name in ("cifar10", "cifar100", "fashion_mnist")
    ),
    *(
        (*_SMALLEST, *choices.split())
        for choices in (
            "optimizer=sgd schedule=constant precision=fp16 accumulation=x2 freeze=backbone",
            "optimizer=adamw schedule=linear precision=bf16 accumulation=x4 freeze=gradual",
            "optimizer=sam schedule=step precision=fp32 accumulation=x8 checkpoint=frequent",
            "optimizer=asam schedule=cosine accumulation=auto freeze=none checkpoint=none",
            "precision=auto accumulation=none checkpoint=default",
        )
    ),
]


def command(*arguments):
    """Run `python -m halfstep` in this process, expect success, and return what it printed."""
    status = 0
    with (
        mock.patch("sys.argv", ["halfstep", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_module("halfstep", run_name="__main__")
        except SystemExit as ending:
            status = ending.code
    assert not status, f"{arguments} exited with {status}:\n{output.getvalue()}"
    return output.getvalue()


def _model_keys(name):
    """A checkpoint never names code, so a user's own model must be chosen again."""
    return ["model=mine"] if name == "own_model" else []


def finish(name, run):
    command("train", f"resume={run}", *_model_keys(name))


def score(name, weights):
    """Return the metrics, and the ten best predictions for one image.

    A detector's AP is about zero after three steps, so its predictions tell more than its metrics.
    """
    keys = [f"weights={weights}", "device=cpu", *_model_keys(name)]
    command("eval", *keys, *_GENERATED, "run_dir=scores")
    metrics = json.loads(Path("scores/summary.json").read_text())["metrics"]
    shutil.rmtree("scores")
    if name == "moco":
        return {"metrics": metrics, "predictions": []}
    predictor = halfstep.load(weights, *keys[1:])
    (found,) = predictor.predict(["inputs/unsplit_boxes/JPEGImages/img0.jpg"], min_score=0)
    predictions = [[each.label, each.score, *(each.box or ())] for each in found[:10]]
    return {"metrics": metrics, "predictions": predictions}


class _Started(BaseException):
    """Ends a run at its first forward pass. It is no Exception, so that nothing handles it."""


def resolved_config(recipe):
    """Start a run, and return its config.yaml as dotted keys, without paying for an update."""
    file = Path("started/config.yaml")

    def stop(*_):
        if file.exists():
            raise _Started

    images = np.zeros((6, 32, 32, 3), np.uint8)
    download = mock.Mock(
        return_value=SimpleNamespace(data=images, targets=[0, 1] * 3, classes=["a", "b"])
    )
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(stop),
        mock.patch.multiple(
            "torchvision.datasets", CIFAR10=download, CIFAR100=download, FashionMNIST=download
        ),
        # Drawing random weights for the full-sized models would take most of the time.
        mock.patch.multiple("torch.nn.init", kaiming_uniform_=_zero, kaiming_normal_=_zero),
        suppress(_Started),
    ):
        command("train", *recipe, "device=cpu", "run_dir=started")
    config = dict(_flatten(yaml.safe_load(file.read_text())))
    shutil.rmtree("started")
    return config


def _zero(tensor, *_, **__):
    return torch.nn.init.zeros_(tensor)


def _flatten(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parameters_of(function):
    """Return [name, kind, default] for each parameter. A required one's default is None."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]
