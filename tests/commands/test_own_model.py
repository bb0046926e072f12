import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.support import REPOSITORY, assert_same_run, checkpoint_of, write_images, write_voc

DETECTOR = """
import torch, halfstep

class OneBox(halfstep.Detector):
    def __init__(self, classes):
        super().__init__(classes)
        self.head = torch.nn.Linear(3, 4)

    def forward(self, images):
        return 10 * self.head(images.mean(dim=(2, 3))).float() + torch.tensor([0, 0, 40, 40])

    def compare(self, outputs, boxes, labels):
        return halfstep.Losses({"box": (outputs - boxes[:, 0]).abs().sum()}, len(boxes))

    def scored_boxes(self, outputs):
        return outputs[:, None, None], torch.ones(len(outputs), 1, len(self.classes))
"""


@pytest.fixture(autouse=True)
def example(halfstep, monkeypatch):
    shutil.copytree(REPOSITORY / "examples" / "own_model", ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("models", "models.small_net", "one_box"):
        sys.modules.pop(name, None)


def test_it_gets_every_option_and_resumes_exactly(halfstep):
    keys = (
        "model=small_net",
        "model.channels=4",
        "precision=fp16",
        "accumulation=x2",
        "optimizer=sam",
        "freeze=backbone",
        "freeze.until_epoch=2",
    )
    halfstep.train(*keys, "run_dir=unbroken", "plots=true")
    assert (
        "resume=broken model=small_net"
        in halfstep.train(*keys, "run_dir=broken", "stop_after=4").out
    )
    assert "Give model=small_net again" in halfstep.resume("broken", status=2).err
    halfstep.resume("broken", "model=small_net", "plots=true")
    assert_same_run("broken", "unbroken")
    assert checkpoint_of("broken")["model"]["head.weight"].shape == (6, 16)

    write_images("photos", {".": 2})
    halfstep("predict", "weights=broken", "model=small_net", "source=photos", "run_dir=out")
    assert len(json.loads(Path("out/predictions.json").read_text())) == 2
    halfstep("export", "weights=broken", "model=small_net", "format=onnx", "out=net.onnx")


def test_a_target_in_a_checkpoint_is_never_run(halfstep):
    halfstep.train("model=small_net", "run_dir=run", "stop_after=1")
    checkpoint = checkpoint_of("run")
    assert "_target_" not in checkpoint["config"]["model"]
    Path("planted.py").write_text("open('ran', 'w')")
    checkpoint["config"]["model"]["_target_"] = "planted.Model"
    torch.save(checkpoint, "edited.pt")
    halfstep.resume("edited.pt", status=2)
    halfstep("eval", "weights=edited.pt", status=2)
    halfstep("audit", "weights=edited.pt", status=2)
    assert not Path("ran").exists()


def test_a_detector(halfstep):
    Path("one_box.py").write_text(DETECTOR)
    Path("conf/model/one_box.yaml").write_text("name: one_box\n_target_: one_box.OneBox\n")
    assert (
        "AP50"
        in halfstep.train("model=one_box", f"data.root={write_voc('voc')}", "precision=bf16").out
    )


def test_mistakes_are_named(halfstep):
    assert (
        "Did you mean model.channels"
        in halfstep.train("model=small_net", "model.chanels=3", status=2).err
    )
    assert (
        "cannot be imported"
        in halfstep.train("model=small_net", "model._target_=models.big.Net", status=2).err
    )
    shutil.copy("conf/model/small_net.yaml", "conf/model/ssd.yaml")
    assert "has a built-in's name" in halfstep.train("model=ssd", status=2).err


def test_a_users_option_on_a_built_in_model_can_be_repeated(halfstep):
    Path("conf/model/mine.yaml").write_text(
        "# @package _global_\ndefaults: [yolov3_tiny, _self_]\nmodel: {loss: darknet}\n"
    )
    for stop in (1, 2):
        halfstep.train("model=mine", "run_dir=run", "resume=auto", f"stop_after={stop}")
    assert checkpoint_of("run")["config"]["model"]["loss"] == "darknet"
