import csv
import json
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

from halfstep.data.batches import TrainingBatches
from halfstep.data.shapes import generate_shapes
from halfstep.models.detector import Detections
from halfstep.visualization.mistakes import detection_mistakes
from tests.small_models import FAMILIES
from tests.support import summary_of, tensorboard_steps, write_voc

JUDGED = {"curves", "batch", "predictions", "worst", "precision_recall", "confusion"}
AWKWARD_NAME = "<b>[red]=1+1"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("family", "pictures"),
    [("ssd", JUDGED), ("classifier", JUDGED), ("moco", {"curves", "batch", "neighbours"})],
)
def test_a_run_leaves_its_pictures_in_three_places(halfstep, family, pictures):
    assert (
        "Could not draw"
        not in halfstep.train(*FAMILIES[family], "plots=true", "epochs=1", "run_dir=run").out
    )
    assert {file.stem for file in Path("run/plots").iterdir()} == pictures
    assert {f"plots/{name}" for name in pictures} <= tensorboard_steps("run").keys()
    assert [source[:11] for source in Page("run/report.html").sources] == ["data:image/"] * len(
        pictures
    )


def test_a_class_name_stays_text(halfstep):
    write_voc("voc", [AWKWARD_NAME.replace("<", "&lt;"), "$\\frac$", "=cmd"])
    out = halfstep.train("data.root=voc", "plots=true", "epochs=1", "run_dir=run").out
    assert AWKWARD_NAME in out
    assert "Could not draw" not in out
    page = Page("run/report.html")
    assert AWKWARD_NAME in page.texts
    assert "b" not in page.tags
    with Path("run/per_class.csv").open(newline="", encoding="utf-8") as file:
        assert {AWKWARD_NAME, "'=cmd"} < {row["class"] for row in csv.DictReader(file)}


def test_a_failure_in_drawing_never_fails_a_run(halfstep, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", None)
    assert (
        "Could not draw curves.png" in halfstep.train("plots=true", "epochs=1", "run_dir=run").out
    )
    assert summary_of("run")["status"] == "finished"
    assert len(Page("run/report.html").sources) == 3


def test_the_confusion_counts_hits_misses_and_wrong_classes():
    dataset = generate_shapes(1, 6)
    found = {}
    for image in range(6):
        boxes, labels, _ = (torch.from_numpy(each) for each in dataset.val.objects(image))
        kept = slice(0 if image == 1 else None)
        found[image] = Detections(
            boxes[kept], torch.ones(len(boxes))[kept], ((labels + (image == 0)) % 3)[kept]
        )
    mistakes = detection_mistakes(dataset.val, dataset.classes, found)
    counts = np.diff(dataset.val.offsets)
    assert mistakes.confusion.trace() == counts[2:].sum()
    assert mistakes.confusion[:, -1].sum() == counts[1]
    assert list(mistakes.errors.values()) == [*counts[:2], 0, 0, 0, 0]


def test_profile_reports_each_phase_and_writes_a_trace(halfstep):
    assert "Where the time went" in halfstep.train("profile=true", "run_dir=run").out
    phases = {"waiting for data", "forward", "backward", "optimizer", "evaluation", "saving"}
    assert summary_of("run")["seconds"].keys() == phases | {"other"}
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    assert {"forward", "backward"} <= {event["name"] for event in events}


def test_a_run_that_starves_says_so_once(halfstep, monkeypatch):
    build = TrainingBatches.__getitem__
    monkeypatch.setattr(
        TrainingBatches, "__getitem__", lambda *args: time.sleep(0.01) or build(*args)
    )
    monkeypatch.setattr("halfstep.engine.logging.reporter._SECONDS_TO_JUDGE", 0)
    monkeypatch.setattr("halfstep.engine.logging.reporter._MAX_WAITING", 0)
    assert halfstep.train().out.count("Raise workers") == 1
