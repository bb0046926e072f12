"""A run's `plots/`, and the one self-contained page that gathers them."""

import base64
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from halfstep import __version__
from halfstep.data.dataset import DetectionDataset
from halfstep.data.image_sets import ImageDataset
from halfstep.data.loader import Batches, load_batches
from halfstep.engine.checkpoint.run_files import read_summary
from halfstep.engine.contract import Evaluator
from halfstep.engine.logging.metrics_log import MetricsLog, read_rows
from halfstep.engine.logging.reporter import METRIC_TITLES
from halfstep.files import write_csv, write_text
from halfstep.models.moco.monitor import FeatureMonitor
from halfstep.visualization import results
from halfstep.visualization.charts import never_failing
from halfstep.visualization.curves import draw_curves
from halfstep.visualization.mistakes import Mistakes, class_mistakes, detection_mistakes

_TITLES = {
    "curves.png": "Curves",
    "predictions.jpg": "Truth beside prediction",
    "worst.jpg": "The worst validation images",
    "precision_recall.png": "Precision and recall by class",
    "confusion.png": "Confusion",
    "neighbours.jpg": "Nearest neighbours",
    "batch.jpg": "A training batch, augmented",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c1c1c; background: white; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; font-size: 1.15rem } img { max-width: 100% }
table { border-collapse: collapse } td, th { padding: .2rem 1.5rem .2rem 0; text-align: left }
tr { border-bottom: 1px solid #ddd } td { font-variant-numeric: tabular-nums }
pre { background: #f5f5f5; padding: 1rem; overflow-x: auto }
"""


class Material(NamedTuple):
    folder: Path
    dataset: DetectionDataset | ImageDataset | None
    training: Batches
    evaluator: Evaluator[Any] | None
    outputs: list[Any]  # of the latest evaluation by this process; empty if it made none
    releases: Sequence[float]
    device: torch.device


def write_report(material: Material, metrics_log: MetricsLog) -> None:
    with never_failing("the report"):
        plots, summary = material.folder / "plots", read_summary(material.folder)
        plots.mkdir(exist_ok=True)
        for name, draw in _pictures(material, summary):
            with never_failing(name):
                draw(plots / name)
                metrics_log.write_image(summary["step"], f"plots/{Path(name).stem}", plots / name)
        write_csv(material.folder / "per_class.csv", _scores(summary))
        write_text(material.folder / "report.html", _page(material.folder, summary))


def _pictures(
    material: Material, summary: dict[str, Any]
) -> Iterator[tuple[str, Callable[[Path], None]]]:
    dataset, outputs = material.dataset, material.outputs
    yield (
        "curves.png",
        partial(draw_curves, read_rows(material.folder), material.releases, summary["resumed_at"]),
    )
    if dataset is None:
        return
    classes = dataset.classes

    @cache
    def mistakes() -> Mistakes:
        if isinstance(dataset, DetectionDataset):
            found = {at: each for batch in outputs for at, each in batch.detections.items()}
            return detection_mistakes(dataset.val, classes, found)
        return class_mistakes(
            classes, *(torch.cat(column) for column in list(zip(*outputs, strict=True))[:4])
        )

    def draw_batch(file: Path) -> None:
        (batch,) = load_batches(material.training, range(1), workers=0, device=material.device)
        results.draw_batch(batch, classes, file)

    yield "batch.jpg", draw_batch
    if (
        outputs
        and isinstance(material.evaluator, FeatureMonitor)
        and isinstance(dataset, ImageDataset)
    ):
        yield "neighbours.jpg", partial(results.draw_neighbours, dataset, outputs)
    elif outputs:
        yield (
            "predictions.jpg",
            lambda file: results.draw_comparisons(
                dataset.val, classes, mistakes(), file, worst=False
            ),
        )
        yield (
            "worst.jpg",
            lambda file: results.draw_comparisons(
                dataset.val, classes, mistakes(), file, worst=True
            ),
        )
        yield (
            "precision_recall.png",
            lambda file: results.draw_precision_recall(classes, mistakes(), file),
        )
        yield "confusion.png", lambda file: results.draw_confusion(classes, mistakes(), file)


def _scores(summary: dict[str, Any]) -> list[list[str]]:
    metrics, scored = (
        summary["metrics"],
        [("(all)", summary["metrics"]), *summary["per_class"].items()],
    )
    rows = [
        [name, *(f"{scores[each]:.3f}" if each in scores else "" for each in metrics)]
        for name, scores in scored
    ]
    return [["class", *metrics], *rows]


def _page(folder: Path, summary: dict[str, Any]) -> str:
    title = escape(folder.resolve().name)
    parts = [
        f"<h1>{title}</h1>",
        f"<p>{summary['status'].capitalize()} at step {summary['step']:,} of "
        f"{summary['total_steps']:,}.</p>",
    ]
    if summary["metrics"]:
        header, *rows = _scores(summary)
        parts += [
            "<h2>The latest evaluation</h2>",
            _table([METRIC_TITLES.get(each, each) for each in header], rows),
        ]
    for name, heading in _TITLES.items():
        if (file := folder / "plots" / name).exists():
            kind, content = (
                "png" if name.endswith("png") else "jpeg",
                base64.b64encode(file.read_bytes()).decode(),
            )
            parts += [
                f"<h2>{heading}</h2>",
                f'<img alt="{heading}" src="data:image/{kind};base64,{content}">',
            ]
    versions = [["halfstep", __version__], ["Python", platform.python_version()]]
    versions += [[name, version(name)] for name in ("torch", "torchvision")]
    config = (folder / "config.yaml").read_text(encoding="utf-8")
    parts += [
        "<h2>Versions</h2>",
        _table([], versions),
        "<h2>Config</h2>",
        f"<pre>{escape(config)}</pre>",
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{title}</title><style>{_STYLE}</style>"
    return "\n".join(['<!doctype html><html lang="en">', head, *parts, "</html>\n"])


def _table(header: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return (
            f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
            if cells
            else ""
        )

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"
