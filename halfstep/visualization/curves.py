"""Training curves for one run, or for several runs overlaid."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from halfstep.engine.logging.titles import metric_title
from halfstep.visualization.charts import chart, display_name

Rows = Sequence[Mapping[str, Any]]  # The rows of metrics.jsonl.
_MAX_POINTS = 200  # A longer loss curve is averaged down to this many.


def draw_curves(
    rows: Rows, marks: Mapping[str, Sequence[int]], has_loss_scale: bool, file: Path
) -> None:
    """Plot one run. `marks` gives the steps of up to three kinds of event, such as resumes."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    loss_terms = [name for name in names if name.startswith("loss/")]
    panels = {
        "Loss": ["loss", *(loss_terms if len(loss_terms) > 1 else []), "val/loss"],
        "Validation": [name for name in names if name.startswith("val/") and name != "val/loss"],
        "Learning rate": ["lr"],
        "Loss scale": ["loss_scale"] if has_loss_scale else [],
    }
    panels = {title: shown for title, shown in panels.items() if shown}
    grid, size = ((2, 2), (11, 6.5)) if len(panels) == 4 else ((1, len(panels)), (11, 3.8))
    with chart(file, *size) as figure:
        for axes, (title, shown) in zip(figure.subplots(*grid).flat, panels.items(), strict=True):
            for name in shown:
                label = name.replace("val/loss", "validation").rpartition("/")[2]
                _plot(axes, rows, name, metric_title(label))
            for (event, steps), style in zip(marks.items(), ("--", ":", "-."), strict=False):
                for index, step in enumerate(steps):
                    legend = None if index else event
                    axes.axvline(step, color="grey", linestyle=style, linewidth=1, label=legend)
            axes.set(title=title, xlabel="step")
            if title == "Loss scale":
                axes.set_yscale("log", base=2)
                axes.yaxis.set_major_formatter("{x:g}")
            if title in ("Loss", "Validation") and axes.get_legend_handles_labels()[0]:
                axes.legend(frameon=False)


def draw_overlaid_curves(runs: Mapping[str, Rows], file: Path) -> None:
    """Plot each run's loss, and the validation metric that picks its best checkpoint."""
    with chart(file, 12, 4.5) as figure:
        losses, scores = figure.subplots(1, 2)
        metrics = set()
        for index, (run, rows) in enumerate(runs.items()):
            metric = next((name for row in rows for name in row if name.startswith("val/")), "")
            metrics.add(metric.removeprefix("val/"))
            style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            _plot(losses, rows, "loss", display_name(run), **style)
            _plot(scores, rows, metric, None, **style)
        losses.set(title="Loss", xlabel="step")
        scores.set(title=f"Validation {', '.join(sorted(metrics - {''}))}", xlabel="step")
        if losses.lines:
            figure.legend(loc="outside right upper", frameon=False)


def _plot(axes: Axes, rows: Rows, name: str, label: str | None, **style: Any) -> None:
    points = np.array([(row["step"], row[name]) for row in rows if row.get(name) is not None])
    if not len(points):
        return
    if name.startswith("loss") and name != "loss_scale" and len(points) > _MAX_POINTS:
        size = math.ceil(len(points) / _MAX_POINTS)  # Unequal chunks would differ in noise.
        points = np.array([points[at : at + size].mean(0) for at in range(0, len(points), size)])
    marker = "." if name.startswith("val/") or len(points) == 1 else None
    axes.plot(*points.T, label=label, marker=marker, linewidth=1.3, **style)
