"""The benchmarks still run. Their figures are not judged here."""

import json

import pytest

from benchmarks import gpu_check, loops, speed
from benchmarks.generated_files import write_shapes, write_textures
from benchmarks.measuring import Row
from tests.small_models import FAMILIES


@pytest.mark.parametrize(
    "name", ["fp32", "updates", "limit", "saving", "resuming", "answering", "augmenting", "scoring"]
)
def test_a_measure_runs(name, tmp_path, narrow_models):
    speed.main(["--quick", "--only", name, "--out", str(tmp_path / "out.json")])
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert min(row["ratio"] for row in rows) > 0


@pytest.mark.parametrize("family", ["ssd", "moco", "faster_rcnn"])
def test_the_plain_loop_trains(family, tmp_path, narrow_models):
    root = (write_textures if family == "moco" else write_shapes)(tmp_path, 12)
    keys = [*FAMILIES[family], f"data.root={root}", "image_size=64", "batch_size=2", "device=cpu"]
    assert loops.main("plain", 3, [*keys, "model.backbone=resnet18", "model.width=16"]) > 0


def test_the_gpu_check_runs_on_a_cpu_when_told_to(tmp_path):
    assert (
        gpu_check.main(
            ["--quick", "--device=cpu", "--only", "moco", "--out", str(tmp_path / "out.json")]
        )
        == 0
    )
    assert len(json.loads((tmp_path / "out.json").read_text())["rows"]) == 1


def test_a_target_is_judged_by_the_median_ratio():
    assert Row("", "", [1, 4, 30], [2, 2, 2], at_least=2).is_met
    assert not Row("", "", [1, 4, 30], [2, 2, 2], at_most=1.9).is_met
