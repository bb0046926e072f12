import csv
import os
import signal
from pathlib import Path

import pytest
from tensorboard.plugins.hparams import metadata

from halfstep.config.arguments import parse_arguments
from halfstep.config.sweeps import read_sweep
from halfstep.training.sweep_jobs import job_slots, run_trial
from tests.support import (
    TINY_RUN,
    assert_identical,
    checkpoint_of,
    start_training,
    summary_of,
    tensorboard_steps,
    wait_for_steps,
    write_voc,
)


def results(folder):
    with Path(folder, "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def plan(*arguments):
    return read_sweep(parse_arguments(arguments))


def test_six_jobs_killed_in_the_third_and_repeated(halfstep):
    fixed = ("checkpoint.every_steps=1", "epochs=4")
    keys = ("-m", *fixed, "precision=fp32,fp16", "seed=0,1,2", "run_dir=sweep")
    with start_training(*TINY_RUN, *keys) as process:
        wait_for_steps(process, "sweep", "fp32_seed-2_*/checkpoints/last.pt")
        process.kill()
        process.communicate()  # which ends only once the job has died too
    assert [summary_of(job)["status"] for job in sorted(Path("sweep").iterdir())] == [
        "finished",
        "finished",
        "running",
    ]
    logs = {file: file.read_bytes() for file in sorted(Path("sweep").glob("*/train.log"))[:2]}

    assert halfstep.train(*keys).out.count("already finished") == 2

    assert {file: file.read_bytes() for file in logs} == logs
    assert len(results("sweep")) == 6
    for row in results("sweep"):
        job, alone = Path("sweep", row["run"]), row["run"]
        halfstep.train(
            *fixed, f"precision={row['precision']}", f"seed={row['seed']}", f"run_dir={alone}"
        )
        assert_identical(checkpoint_of(job)["model"], checkpoint_of(alone)["model"])
        assert (row["status"], float(row["ap50"])) == (
            "finished",
            round(summary_of(alone)["metrics"]["ap50"], 3),
        )
        assert metadata.SESSION_START_INFO_TAG in tensorboard_steps(job)


def test_a_failed_job_shows_and_stops_no_other(halfstep):
    write_voc("voc")
    result = halfstep.train(
        "-m", "data.root=nowhere,voc", "parallel=2", "epochs=1", "run_dir=sweep", status=1
    )
    assert "data.root=nowhere: does not exist" in result.out
    assert [row["status"] for row in results("sweep")] == ["failed", "finished"]


def test_ctrl_c_saves_the_job_and_starts_no_other(tmp_path):
    with start_training(
        "-m", *TINY_RUN, "epochs=9999", "seed=0,1", f"run_dir={tmp_path}"
    ) as process:
        wait_for_steps(process, tmp_path, "*/metrics.jsonl")
        os.killpg(process.pid, signal.SIGINT)
        out, _ = process.communicate(timeout=120)
    assert process.returncode == 130, out
    assert [row["status"] for row in results(tmp_path)] == ["stopped", "not started"]
    assert checkpoint_of(tmp_path / results(tmp_path)[0]["run"])["step"] > 0


def test_every_job_is_checked_before_the_first_starts(halfstep):
    assert (
        "precision=fp61"
        in halfstep.train("-m", "precision=fp32,fp61", "run_dir=sweep", status=2).err
    )
    assert not Path("sweep").exists()
    assert "add -m" in halfstep.train("precision=fp32,fp16", status=2).err


def test_submitits_launcher_runs_jobs_and_hydra_gets_the_metric(halfstep):
    keys = ("model=classifier", "model.width=4", "image_size=16", "epochs=1", "seed=0,1")
    halfstep.train("-m", "hydra/launcher=submitit_local", *keys, "run_dir=sweep")
    assert [row["status"] for row in results("sweep")] == ["finished"] * 2
    assert list(Path("sweep").rglob(".submitit"))
    job, root = plan(*TINY_RUN, *keys).jobs[0], Path("sweep")
    assert run_trial(root, job) == summary_of(job.folder_in(root))["best_metrics"]["top1"]


def test_values_are_split_outside_brackets_and_quotes():
    jobs = plan("schedule.milestones=[0.5,0.7],[0.9]", "seed=range(2)", "data.root='a,b'").jobs
    assert [list(job.swept.values()) for job in jobs] == [
        [m, s] for m in ("[0.5,0.7]", "[0.9]") for s in "01"
    ]


def test_a_job_keeps_its_folder_when_the_sweep_grows(tmp_path):
    first = plan("seed=0,1", "precision=fp16").jobs[0].folder_in(tmp_path)
    first.mkdir()
    assert (
        plan("seed=0,1,2", "precision=fp16,fp32", "workers=2").jobs[0].folder_in(tmp_path) == first
    )
    assert plan("seed=0,1", "precision=fp16", "epochs=7").jobs[0].folder_in(tmp_path) != first
    assert {job.folder_in(tmp_path).parent for job in plan("data.root=../..,/a/b").jobs} == {
        tmp_path
    }


def test_jobs_side_by_side_get_their_own_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [
        each["CUDA_VISIBLE_DEVICES"]
        for each in job_slots(plan("seed=0,1", "parallel=2", "devices=2"))
    ] == ["4,5", "6,7"]
    with pytest.raises(Exception, match="needs 5 GPUs"):
        job_slots(plan("seed=0,1", "parallel=5"))


def test_compare_shows_what_differs_and_keeps_text_as_text(halfstep):
    halfstep.train("epochs=1", "run_dir==1+1")
    halfstep.train("epochs=1", "run_dir=other", "precision=bf16")
    assert "=1+1" in halfstep("compare", "=1+1", "other", "run_dir=out").out
    first, second = results("out")
    assert list(first)[:3] == ["run", "precision", "status"]
    assert (first["run"], second["precision"]) == ("'=1+1", "bf16")
    assert Path("out/curves.png").exists()
    assert "holds no run" in halfstep("compare", "out", status=2).err
