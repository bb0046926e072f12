"""The benchmarks still run. Their figures are not judged here."""

import json
import subprocess
import sys

import pytest

from benchmarks import gpu_check, gpu_stages, loops, speed
from benchmarks.generated_files import write_shapes, write_textures
from benchmarks.measuring import Row
from tests.simulated_cuda import skip_if_unsupported
from tests.small_models import FAMILIES
from tests.support import REPOSITORY


@pytest.mark.parametrize(
    "name", sorted(speed.MEASURES.keys() - {"accuracy", "overhead", "memory", "indexing"})
)
@pytest.mark.slow
def test_a_measure_runs(name, tmp_path, narrow_models):
    speed.main(["--quick", "--only", name, "--out", str(tmp_path / "out.json")])
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert min(row["ratio"] for row in rows) > 0


@pytest.mark.parametrize("family", ["ssd", "moco", "classifier", "faster_rcnn"])
def test_the_plain_loop_trains(family, tmp_path, narrow_models):
    root = (write_textures if family in ("moco", "classifier") else write_shapes)(tmp_path, 12)
    keys = [*FAMILIES[family], f"data.root={root}", "image_size=64", "batch_size=2", "device=cpu"]
    assert loops.main("plain", 3, [*keys, "model.backbone=resnet18", "model.width=16"]) > 0


def gpu_report(tmp_path, *arguments, status):
    assert gpu_check.main(["--quick", *arguments, "--out", str(tmp_path / "out.json")]) == status
    return json.loads((tmp_path / "out.json").read_text())


def statuses(report):
    return [stage["status"] for stage in report["stages"].values()]


def replace_the_tests(monkeypatch, code):
    monkeypatch.setattr(gpu_stages, "_test_command", lambda *_: [sys.executable, "-c", code])


@pytest.mark.slow
def test_the_gpu_check_runs_on_the_simulated_device_and_says_so(tmp_path, capsys):
    skip_if_unsupported()
    report = gpu_report(tmp_path, "--simulate", "--only", "moco", "compiled", status=0)
    assert statuses(report) == ["passed", "passed", "left out"]
    assert "PASSED" in report["stages"]["guarantees"]["output"]
    assert report["simulated"]
    assert "SIMULATED" in report["machine"]
    assert "SIMULATED" in capsys.readouterr().out
    assert [row["at_most"] for row in report["rows"]] == [None]


def test_the_gpu_check_keeps_its_evidence_when_time_runs_out(tmp_path, monkeypatch):
    def slow(bench):
        yield Row("first", "s", [1], [1])
        (tmp_path / "sleeper.py").write_text("import time; print('half way'); time.sleep(600)")
        bench.run_on_device(["sleeper"], environment={"PYTHONPATH": str(tmp_path)})

    replace_the_tests(monkeypatch, "import time; print('test_one PASSED'); time.sleep(600)")
    monkeypatch.setitem(gpu_stages.MEASURES, "yolo", slow)
    report = gpu_report(tmp_path, "--device=cpu", "--limit=3", "--only", "yolo", status=1)
    assert statuses(report) == ["out of time", "out of time"]
    assert "test_one PASSED" in report["stages"]["guarantees"]["output"]
    assert "half way" in report["stages"]["yolo"]["output"]
    assert [row["name"] for row in report["rows"]] == ["Tiny: first"]


def test_the_gpu_check_outlives_a_failure_and_has_a_report_at_all_times(tmp_path, monkeypatch):
    def interrupted(bench):
        raise KeyboardInterrupt

    replace_the_tests(monkeypatch, "pass")
    monkeypatch.setitem(gpu_stages.MEASURES, "yolo", lambda bench: 1 / 0)
    monkeypatch.setitem(gpu_stages.MEASURES, "faster_rcnn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gpu_report(tmp_path, "--device=cpu", status=None)
    report = json.loads((tmp_path / "out.json").read_text())
    assert statuses(report) == ["passed", "failed", "running", "not run", "not run"]
    assert "ZeroDivisionError" in report["stages"]["yolo"]["output"]


def test_the_gpu_check_names_missing_packages_before_it_starts():
    without_packages = [sys.executable, "-S", "-m", "benchmarks.gpu_check"]
    done = subprocess.run(without_packages, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 2
    assert all(name in done.stderr for name in ("hydra-core", "torchvision", "pytest"))


def test_a_target_is_judged_by_the_median_ratio():
    assert Row("", "", [1, 4, 30], [2, 2, 2], at_least=2).is_met
    assert not Row("", "", [1, 4, 30], [2, 2, 2], at_most=1.9).is_met
