"""Taking turns, and reporting ratios: a figure counts only beside one from the same run."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from halfstep.engine.device import choose_device, describe_device
from halfstep.engine.precision import has_native_bf16
from halfstep.files import write_text
from halfstep.terminal import table

REPOSITORY = Path(__file__).resolve().parents[1]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
WARM_UP_SHARE = 0.25  # of a run's steps, which are not timed


class Bench(NamedTuple):
    """What every measurement is given."""

    scratch: Path
    device: str = "cpu"
    quick: bool = False  # tiny sizes, to show only that the code runs
    bccd: Path | None = None
    peers_python: Path | None = None
    is_simulated: bool = False  # whether `cuda` is the tests' simulated device
    deadline: float | None = None  # by time.monotonic, for the processes that it starts

    def pick(self, full: Any, quick: Any) -> Any:
        return quick if self.quick else full

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0, self.deadline - time.monotonic())

    def run_on_device(
        self,
        arguments: Sequence[object],
        python: Path | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> "Finished":
        """`run_module`, on this bench's device and within its deadline."""
        simulation = ["tests.simulated_cuda", "-m"] if self.is_simulated else []
        return run_module([*simulation, *arguments], python, environment, limit=self.seconds_left())


@dataclass(frozen=True)
class Row:
    """One value a round for each side. The target bounds the median of their ratios."""

    name: str
    unit: str
    ours: list[float]
    other: list[float]
    at_least: float | None = None
    at_most: float | None = None
    peak_gib: list[float] = field(default_factory=list)  # ours, and the other's

    @property
    def ratios(self) -> list[float]:
        return [ours / other for ours, other in zip(self.ours, self.other, strict=True)]

    @property
    def is_met(self) -> bool:
        return (self.at_least or 0) <= median(self.ratios) <= (self.at_most or float("inf"))

    def cells(self) -> list[str]:
        target = (
            f"≥ {self.at_least:g}"
            if self.at_least
            else f"≤ {self.at_most:.3g}"
            if self.at_most
            else ""
        )
        return [
            self.name,
            self.unit,
            *(f"{median(side):.4g}" for side in (self.ours, self.other)),
            f"{median(self.ratios):.2f}",
            f"{min(self.ratios):.2f} to {max(self.ratios):.2f}"
            if len(self.ours) > 1
            else "one round",
            " / ".join(f"{each:.2f}" for each in self.peak_gib),
            target,
            target and ("met" if self.is_met else "MISSED"),
        ]


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_gib: float

    @property
    def answer(self) -> Any:
        """The JSON on the process's last line."""
        return json.loads(self.output.splitlines()[-1])


def fast_precisions() -> list[str]:
    """Those that this CPU has kernels for."""
    return ["fp32", "bf16"] if has_native_bf16() else ["fp32"]


def in_turn(rounds: int, *measures: Callable[[], Any]) -> list[list[Any]]:
    """Each measure's results. Taking turns spreads a machine's drift over all of them."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [list(each) for each in zip(*results, strict=True)]


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def run_module(
    arguments: Sequence[object],
    python: Path | None = None,
    environment: Mapping[str, str] | None = None,
    status: int = 0,
    limit: float | None = None,
) -> Finished:
    """`python -m`, in a process of its own. Raises TimeoutError after `limit` seconds."""
    command = [str(python or sys.executable), "-m", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        # Files rather than pipes, which a killed process's workers could hold open.
        figures, out, err = (Path(folder, name) for name in ("figures", "out", "err"))
        # Started from a small process, since a child's peak starts at its parent's size.
        launcher = [sys.executable, "-S", str(REPOSITORY / "benchmarks" / "peak_memory.py")]
        with out.open("wb") as stdout, err.open("wb") as stderr:
            done = subprocess.run(
                [*launcher, str(figures), json.dumps(limit), *command],
                cwd=REPOSITORY,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
                stdout=stdout,
                stderr=stderr,
            )
        output, errors = (file.read_text(errors="replace") for file in (out, err))
        seconds, peak_gib, ran_out_of_time = json.loads(figures.read_text())
    last_output = (output + errors)[-3000:]
    if ran_out_of_time:
        raise TimeoutError(f"{' '.join(command)} ran out of time:\n{last_output}")
    if done.returncode != status:
        raise RuntimeError(f"{' '.join(command)} failed:\n{last_output}")
    return Finished(output, seconds, peak_gib)


def describe_machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")),
        platform.processor(),
    )
    cpu += f", {torch.backends.cpu.get_cpu_capability()}"
    return f"{describe_device(choose_device(device))}; {cpu}; torch {torch.__version__}"


def write_report(rows: Sequence[Row], file: Path, **facts: object) -> str:
    """As JSON. Returns the table."""
    entries = [asdict(row) | {"ratio": median(row.ratios), "is_met": row.is_met} for row in rows]
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, json.dumps({**facts, "rows": entries}, indent=2, ensure_ascii=False))
    header = ["", "unit", "first", "second", "ratio", "spread", "peak GiB", "target", ""]
    return table([header, *(row.cells() for row in rows)], left_aligned=2)
