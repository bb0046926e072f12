"""Writes a run's `plots/`, `per_class.csv` and self-contained `report.html`."""

import base64
import mimetypes
import platform
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from halfstep import __version__
from halfstep.engine.checkpoint.run_files import read_summary
from halfstep.engine.logging.metrics_log import MetricsLog, read_rows
from halfstep.engine.logging.reporter import METRIC_TITLES
from halfstep.files import write_csv, write_text
from halfstep.visualization.charts import never_failing
from halfstep.visualization.curves import draw_curves
from halfstep.visualization.task_plots import Plots

# The plots that the page shows if they exist, in order, with their headings.
_HEADINGS = {
    "curves.png": "Curves",
    "predictions.jpg": "Ground truth and predictions",
    "worst.jpg": "The worst validation images",
    "precision_recall.png": "Precision and recall by class",
    "confusion.png": "Confusion matrix",
    "neighbours.jpg": "Nearest neighbours",
    "batch.jpg": "An augmented training batch",
}


def write_report(
    folder: Path, task_plots: Plots, unfreezes: Sequence[float], metrics_log: MetricsLog
) -> None:
    with never_failing("the report"):
        summary = read_summary(folder)
        curves = partial(draw_curves, read_rows(folder), unfreezes, summary["resumed_at"])
        (folder / "plots").mkdir(exist_ok=True)
        plots: Plots = {"curves.png": curves, **task_plots}
        for name, draw in plots.items():
            with never_failing(name):
                draw(file := folder / "plots" / name)
                metrics_log.write_image(summary["step"], f"plots/{file.stem}", file)
        write_csv(folder / "per_class.csv", [["class", *summary["metrics"]], *_score_rows(summary)])
        write_text(folder / "report.html", _render_page(folder, summary))


def _score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Return a row for all classes together and one per class, with a column per metric."""
    metrics = summary["metrics"]
    return [
        [name, *(f"{scores[metric]:.3f}" if metric in scores else "" for metric in metrics)]
        for name, scores in [("(all)", metrics), *summary["per_class"].items()]
    ]


def _render_page(folder: Path, summary: dict[str, Any]) -> str:
    plots = [
        (heading, mimetypes.types_map[file.suffix], base64.b64encode(file.read_bytes()).decode())
        for name, heading in _HEADINGS.items()
        if (file := folder / "plots" / name).exists()
    ]
    versions = {"halfstep": __version__, "Python": platform.python_version()}
    loader = FileSystemLoader(Path(__file__).parent)
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return jinja.get_template("report.html.jinja").render(
        title=folder.resolve().name,
        summary=summary,
        metric_titles=[METRIC_TITLES.get(name, name) for name in summary["metrics"]],
        score_rows=_score_rows(summary),
        plots=plots,
        versions=versions | {name: version(name) for name in ("torch", "torchvision")},
        config=(folder / "config.yaml").read_text(encoding="utf-8"),
    )
