"""Runs, sweeps and exports that the release wrote open, score and finish as they did then."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from halfstep.data.resizing import resize_for_inference
from tests.release import scenarios, user_code
from tests.release.scenarios import LAST_STEP, STOP_STEP, command
from tests.support import checkpoint_of, relative_error, rows_of, summary_of

pytestmark = pytest.mark.usefixtures("workspace")


# These draw their samples or views otherwise than the release did, from the same distributions.
_DRAWN_ANEW = ("faster_rcnn", "moco")


@pytest.fixture(autouse=True)
def pixels_as_released(monkeypatch):
    """The faster resizing moves pixels by a grey level, which would hide smaller faults here."""

    def resize(pixels, size):
        return np.array(resize_for_inference(Image.fromarray(pixels), size))

    for module in ("augment", "fitted_images"):
        monkeypatch.setattr(f"halfstep.data.{module}.resize_for_training", resize)


def assert_same_finish(run, expected):
    """The last update must be the release's, but for rounding."""
    summary = summary_of(run)
    assert (summary["status"], summary["resumed_at"]) == ("finished", [STOP_STEP])
    stopped = Path(*("stopped" if part == "finished" else part for part in expected.parts))
    ours, theirs, before = map(checkpoint_of, (run, expected, stopped))
    assert ours["step"] == theirs["step"]
    is_drawn_anew = expected.name in _DRAWN_ANEW
    for part in {"model", "ema"} & theirs.keys():
        assert ours[part].keys() == theirs[part].keys()
        # The key encoder's statistics, which training does not read, now follow the query's.
        names = [name for name in theirs[part] if not re.match(r"key\..*\.running_", name)]
        moved = [
            [each[part][name] - before[part][name] for name in names] for each in (ours, theirs)
        ]
        assert relative_error(*moved) < (0.1 if is_drawn_anew else 1e-3)
    # The rows hold the validation loss, which would show another held-out split.
    for row, released_row in zip(rows_of(run), rows_of(expected), strict=True):
        if not (is_drawn_anew and row["step"] > STOP_STEP):
            assert row.keys() >= released_row.keys()
            # An untrained detector's scores nearly tie, so rounding in an update can reorder them
            # and move its AP. `assert_same_scores` compares AP, on equal weights.
            for name, released in released_row.items():
                if not name.startswith("val_ap"):
                    assert row[name] == pytest.approx(released, rel=1e-4, abs=1e-3), name


def assert_same_scores(scores, expected):
    assert expected["metrics"]
    metrics = {name: scores["metrics"].get(name) for name in expected["metrics"]}
    assert metrics == pytest.approx(expected["metrics"])
    pairs = zip(scores["predictions"], expected["predictions"], strict=True)
    for (label, *numbers), (released_label, *released_numbers) in pairs:
        assert label == released_label
        # Batch norm is folded into the convolutions to predict, which changes fp32's last digits.
        assert numbers == pytest.approx(released_numbers, rel=1e-5, abs=1e-4)


@pytest.mark.parametrize("name", scenarios.RUNS)
def test_a_stopped_run_finishes_at_the_same_weights(release, name):
    shutil.copytree(release.folder / "stopped" / name, "run")
    assert summary_of("run")["status"] == "stopped"
    scenarios.finish(name, "run")
    assert summary_of("run")["step"] == LAST_STEP
    assert_same_finish("run", release.folder / "finished" / name)


def test_a_stopped_run_of_fit_finishes_at_the_same_weights(release):
    shutil.copytree(release.folder / "stopped/fit", "run")
    assert user_code.fit("resume=run").status == "finished"
    assert_same_finish("run", release.folder / "finished/fit")


@pytest.mark.parametrize("name", ["darknet", "own_model", "held_out_classes"])
def test_repeating_a_command_with_resume_auto_continues_its_run(release, name):
    shutil.copytree(release.folder / "stopped" / name, "run")
    command("train", *scenarios.RUNS[name], *scenarios.SHORT, "resume=auto", "run_dir=run")
    assert_same_finish("run", release.folder / "finished" / name)


def test_repeating_a_sweep_resumes_its_jobs(release):
    def jobs():
        return sorted(file.parent for file in Path("sweep").rglob("summary.json"))

    shutil.copytree(release.folder / "stopped/sweep", "sweep")
    finished, stopped = jobs()
    assert [summary_of(job)["status"] for job in jobs()] == ["finished", "stopped"]
    saved_at = (finished / "checkpoints/last.pt").stat().st_mtime_ns

    command(*scenarios.SWEEP, "run_dir=sweep")

    assert jobs() == [finished, stopped]
    assert (finished / "checkpoints/last.pt").stat().st_mtime_ns == saved_at
    assert_same_finish(stopped, release.folder / "finished" / stopped)


@pytest.mark.parametrize("name", scenarios.SCORED_RUNS)
def test_a_run_scores_and_predicts_the_same(release, name):
    assert release.scores[name]["predictions"] or name == "moco"
    scores = scenarios.score(name, release.folder / "stopped" / name)
    assert_same_scores(scores, release.scores[name])


@pytest.mark.parametrize("name", scenarios.EXPORTED_RUNS)
def test_an_export_scores_and_predicts_the_same(release, name):
    scores = scenarios.score(name, f"inputs/{name}.safetensors")
    assert_same_scores(scores, release.export_scores[name])
