"""The GPU check's stages. The report is rewritten around each, so an early end loses nothing."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from benchmarks.gpu_measures import MEASURES
from benchmarks.measuring import REPOSITORY, Bench, Row, describe_machine, write_report
from halfstep.errors import InputError

_SIMULATED = "SIMULATED CUDA device, whose figures say nothing about a GPU's speed"
_QUICK_TESTS = "yolov3_tiny and (7-3 or fp16)"  # of accumulation, overflow and geometry
_MAX_TEST_PROCESSES = 4
_SECONDS_TO_SUM_UP = 20  # for pytest, once it is interrupted
_MAX_OUTPUT_CHARACTERS = 20_000


@dataclass
class Stage:
    limit_seconds: float
    status: Literal["not run", "running", "passed", "failed", "out of time", "left out"] = "not run"
    seconds: float = 0
    output: str = ""

    def describe(self) -> str:
        outcome = f"{self.status}, after {self.seconds:g} s"
        return outcome if self.status == "passed" else f"{outcome}\n{self.output}"


@dataclass
class Report:
    file: Path
    machine: str
    is_simulated: bool
    is_quick: bool
    stages: dict[str, Stage]
    rows: list[Row] = field(default_factory=list)

    def write(self) -> str:
        """Returns the table of the rows."""
        return write_report(
            self.rows,
            self.file,
            machine=self.machine,
            simulated=self.is_simulated,
            quick=self.is_quick,
            stages={name: asdict(stage) for name, stage in self.stages.items()},
        )


def run_stages(
    limits: Mapping[str, float], file: Path, device: str, *, quick: bool, simulate: bool
) -> bool:
    """Whether none of the stages in `limits` failed or ran out of time."""
    stages = {name: Stage(limit) for name, limit in limits.items()}
    report = Report(file, _describe_machine(device, simulate), simulate, quick, stages)
    print(report.machine, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), device, quick or simulate, is_simulated=simulate)
        for name, stage in stages.items():
            stage.status, started = "running", time.monotonic()
            report.write()
            _run_stage(name, bench._replace(deadline=started + stage.limit_seconds), report)
            stage.seconds = round(time.monotonic() - started, 1)
            report.write()
            print(f"{name}: {stage.describe()}", flush=True)
    print(report.write(), report.machine, f"Wrote {file}", sep="\n")
    return all(stage.status in ("passed", "left out") for stage in stages.values())


def _describe_machine(device: str, simulate: bool) -> str:
    if simulate:
        return f"{_SIMULATED}, on {describe_machine('cpu')}"
    try:
        return describe_machine(device)
    except InputError as error:
        raise InputError(f"PyTorch finds no {device} here. --simulate needs no GPU.") from error


def _run_stage(name: str, bench: Bench, report: Report) -> None:
    stage = report.stages[name]
    if name == "guarantees":
        _test_guarantees(stage, bench, report.file.with_suffix(".tests.log"), report.is_quick)
        return
    if name == "compiled" and bench.is_simulated:
        stage.status, stage.output = "left out", "The simulated device cannot compile."
        return
    try:
        for row in MEASURES[name](bench):
            if bench.quick:  # Tiny sizes neither meet nor miss a target.
                label = "Simulated, tiny" if bench.is_simulated else "Tiny"
                row = replace(row, name=f"{label}: {row.name}", at_least=None, at_most=None)
            report.rows.append(row)
        stage.status = "passed"
    except TimeoutError as error:
        stage.status, stage.output = "out of time", str(error)
    except Exception:  # The later stages are still worth their time on the GPU.
        stage.status, stage.output = "failed", traceback.format_exc()


def _test_guarantees(stage: Stage, bench: Bench, log: Path, quick: bool) -> None:
    """Each test's result goes to `log` as it comes."""
    with log.open("wb") as output:
        tests = subprocess.Popen(
            _test_command(bench, quick),
            cwd=REPOSITORY,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        stage.status = "passed" if tests.wait(bench.seconds_left()) == 0 else "failed"
    except subprocess.TimeoutExpired:
        stage.status = "out of time"
        _interrupt(tests)
    stage.output = log.read_text(errors="replace")[-_MAX_OUTPUT_CHARACTERS:]


def _test_command(bench: Bench, quick: bool) -> list[str]:
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", f"--device={bench.device}"]
    # The test of several processes runs on CPUs whatever the device, and `make test` has it.
    command += ["tests/guarantees", "--ignore=tests/guarantees/test_hardware_keeps_the_recipe.py"]
    if bench.is_simulated:
        command.append("--simulate")
    if quick:
        command += ["-k", _QUICK_TESTS]
    elif find_spec("xdist"):
        command += ["-n", "auto", f"--maxprocesses={_MAX_TEST_PROCESSES}"]
    return command


def _interrupt(tests: "subprocess.Popen[bytes]") -> None:
    """As Ctrl-C does, since pytest then prints the failures that it has seen."""
    tests.send_signal(signal.SIGINT)
    try:
        tests.wait(_SECONDS_TO_SUM_UP)
    except subprocess.TimeoutExpired:
        tests.kill()
        tests.wait()
