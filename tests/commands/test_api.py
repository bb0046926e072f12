import random
import threading
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import halfstep as api
from tests.support import TINY_RUN, assert_same_run, write_voc

pytestmark = pytest.mark.usefixtures("halfstep")


class Signs(api.Model):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = (
            nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8)),
            nn.Linear(8, 2),
        )

    def forward(self, points):
        return self.head(self.backbone(points)).float()

    def losses(self, batch):
        return api.Losses(
            {"class": F.cross_entropy(self(batch["x"]), batch["y"], reduction="sum")},
            len(batch["y"]),
        )

    def metrics(self, batch):
        return {"accuracy": self(batch["x"]).argmax(dim=1) == batch["y"]}


class NoisyPoints(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return {"x": torch.randn(2) / 4 + index % 2 * 2 + random.random() / 4, "y": index % 2}


def test_the_public_names():
    assert sorted(api.__all__) == [
        "Callback",
        "Detector",
        "ImageClassifier",
        "InputError",
        "Losses",
        "Model",
        "Prediction",
        "Predictor",
        "Result",
        "RunError",
        "Verification",
        "fit",
        "load",
        "train",
        "verify",
    ]
    assert all(getattr(api, name).__doc__ for name in api.__all__)


def test_train_load_and_predict():
    result = api.train(*TINY_RUN, f"data.root={write_voc('voc')}")
    assert (result.status, result.step, list(result.metrics)) == ("finished", 6, ["ap", "ap50"])
    predictor, file = api.load(result.run_dir), Path("voc/JPEGImages/img0.jpg")
    from_file, from_image = predictor.predict([file, Image.open(file)], min_score=0)
    assert from_file[0].label in predictor.classes == ["cat", "dog"]
    assert from_file[0].box == pytest.approx(from_image[0].box, abs=0.5)
    with pytest.raises(api.InputError, match="missing"):
        predictor.predict(["missing.jpg"])
    with pytest.raises(api.InputError, match="Did you mean epochs"):
        api.train("epocs=1")


def test_fit_learns_and_resumes_exactly():
    keys = (
        "precision=fp16",
        "optimizer=sam",
        "optimizer.lr=0.05",
        "accumulation=x2",
        "batch_size=8",
        "epochs=3",
        "freeze=gradual",
        "plots=false",
        "device=cpu",
    )
    assert api.fit(Signs(), NoisyPoints(), NoisyPoints(), *keys, "run_dir=unbroken").metrics == {
        "accuracy": 1
    }
    assert (
        api.fit(
            Signs(), NoisyPoints(), NoisyPoints(), *keys, "run_dir=broken", "stop_after=9"
        ).status
        == "stopped"
    )
    api.fit(Signs(), NoisyPoints(), NoisyPoints(), "resume=broken", "workers=2")
    assert_same_run("broken", "unbroken")


def test_fit_works_off_the_main_thread_with_no_validation():
    results = []
    thread = threading.Thread(
        target=lambda: results.append(api.fit(Signs(), NoisyPoints(), None, "epochs=1"))
    )
    thread.start()
    thread.join()
    assert (results[0].status, results[0].metrics) == ("finished", {})
    assert (results[0].run_dir / "report.html").exists()


def test_fit_names_what_is_wrong():
    with pytest.raises(api.InputError, match="map-style dataset"):
        api.fit(Signs(), iter([(1, 2)]))
    with pytest.raises(api.InputError, match="does not apply to fit"):
        api.fit(Signs(), NoisyPoints(), None, "model=ssd")
