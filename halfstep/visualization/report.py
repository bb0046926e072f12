"""Writes a run's `plots/`, `per_class.csv` and self-contained `report.html`."""

import base64
import mimetypes
import platform
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from halfstep import __version__
from halfstep.data.dataset import DetectionDataset
from halfstep.data.image_sets import ImageDataset
from halfstep.data.loader import Batches, load_batches
from halfstep.engine.contract import Batch, Evaluator
from halfstep.engine.logging.metrics_log import MetricsLog, read_rows
from halfstep.engine.logging.reporter import METRIC_TITLES
from halfstep.engine.checkpoint.run_files import read_summary
from halfstep.files import write_csv, write_text
from halfstep.models.moco.monitor import FeatureMonitor
from halfstep.visualization.charts import never_failing
from halfstep.visualization.curves import draw_curves
from halfstep.visualization.task_plots import Plots, classification_plots, detection_plots, moco_plots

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


class Material(NamedTuple):
    folder: Path
    dataset: DetectionDataset | ImageDataset | None
    training: Batches
    evaluator: Evaluator | None
    outputs: list[Any]  # The outputs of this process's latest evaluation; empty if none ran.
    releases: Sequence[float]  # The steps at which weights were unfrozen.
    device: torch.device


def write_report(material: Material, metrics_log: MetricsLog) -> None:
    folder = material.folder
    with never_failing("the report"):
        summary = read_summary(folder)
        curves = partial(draw_curves, read_rows(folder), material.releases, summary["resumed_at"])
        (folder / "plots").mkdir(exist_ok=True)
        plots: Plots = {"curves.png": curves, **_task_plots(material)}
        for name, draw in plots.items():
            with never_failing(name):
                draw(file := folder / "plots" / name)
                metrics_log.write_image(summary["step"], f"plots/{file.stem}", file)
        write_csv(folder / "per_class.csv", [["class", *summary["metrics"]], *_score_rows(summary)])
        write_text(folder / "report.html", _render_page(folder, summary))


def _task_plots(material: Material) -> Plots:
    def load_batch() -> Batch:
        (batch,) = load_batches(material.training, range(1), workers=0, device=material.device)
        return batch

    if material.dataset is None:
        return {}
    if isinstance(material.dataset, DetectionDataset):
        return detection_plots(material.dataset, load_batch, material.outputs)
    if isinstance(material.evaluator, FeatureMonitor):
        return moco_plots(material.dataset, load_batch, material.outputs)
    return classification_plots(material.dataset, load_batch, material.outputs)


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
