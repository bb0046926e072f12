"""`halfstep export`: write a model in another format, and keep it only if it reads back alike."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from halfstep import __version__
from halfstep.commands.export_onnx import write_onnx
from halfstep.commands.trained import Trained, load_trained
from halfstep.config.tools import ExportConfig, ModelRequest
from halfstep.engine.checkpoint.weight_sources import METADATA_KEY, read_weights
from halfstep.errors import InputError, RunError, first_line
from halfstep.files import atomic_write
from halfstep.models.moco import Moco
from halfstep.models.yolo import Yolo
from halfstep.models.yolo.cfg import EXPORT_HEADER, parse_cfg, write_cfg
from halfstep.models.yolo.weights_file import read_weights_file, weights_file_chunks
from halfstep.text_files import read_text

log = logging.getLogger(__name__)


def export(config: ExportConfig, request: ModelRequest) -> int:
    out = Path(config.out).expanduser()
    if out.is_dir() or out.resolve() == Path(config.weights).expanduser().resolve():
        raise InputError(
            f"out={config.out}: is {'a folder' if out.is_dir() else 'the source'}. Name a new file."
        )
    trained = load_trained(
        config.model_copy(update={"device": "cpu", "precision": "fp32"}), request
    )
    writers: dict[str, Callable[[Trained, Path], str]] = {
        "darknet": _write_darknet,
        "safetensors": _write_safetensors,
        "onnx": write_onnx,
    }
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        outcome = writers[config.format](trained, out)
    except OSError as error:
        raise RunError(f"Cannot write {out} ({first_line(error)}). Choose another out=.") from None
    log.info(f"Exported {trained.weights.origin} to {out}.\n{outcome}")
    return 0


def _write_darknet(trained: Trained, out: Path) -> str:
    model, cfg_file, names_file = trained.model, out.with_suffix(".cfg"), out.with_suffix(".names")
    if not isinstance(model, Yolo):
        raise InputError(
            f"format=darknet: holds only YOLOs, not {trained.config.model.name}. Use format=onnx."
        )
    if out in (cfg_file, names_file):
        raise InputError(
            f"out={out}: must name the weights file, such as {out.with_suffix('.weights')}."
        )
    is_ours = cfg_file.exists() and read_text(cfg_file).startswith(EXPORT_HEADER)
    names = "".join(f"{name}\n" for name in trained.classes)
    if not is_ours and (
        cfg_file.exists() or (names_file.exists() and read_text(names_file) != names)
    ):
        raise InputError(
            f"out={out}: would overwrite your own {cfg_file.name} or {names_file.name}. Choose "
            "another name."
        )

    canvas, state = trained.canvas, model.state_dict()
    architecture = model.architecture._replace(input_size=(canvas.width, canvas.height))
    cfg = write_cfg(architecture, letterbox=canvas.resize == "letterbox")
    seen = (trained.weights.checkpoint or {}).get("step", 0) * (trained.config.batch_size or 0)
    with ExitStack() as files:
        weights, cfg_partial, names_partial = (
            files.enter_context(atomic_write(f)) for f in (out, cfg_file, names_file)
        )
        cfg_partial.write_text(cfg, encoding="utf-8")
        names_partial.write_text(names, encoding="utf-8")
        with weights.open("wb") as file:
            file.writelines(weights_file_chunks(architecture, state, seen))

        written = parse_cfg(cfg, str(cfg_file))
        copy = Yolo(
            "darknet",
            trained.classes,
            written.anchors,
            model.nms_iou,
            model.max_detections,
            None,
            cfg_text=cfg,
        )
        copy.load_state_dict(read_weights_file(weights, written)[0], strict=False)
        batch = {
            "images": torch.randint(256, (1, canvas.height, canvas.width, 3), dtype=torch.uint8)
        }
        with torch.no_grad(), _comparing(out):
            found, expected = (
                each.scored_boxes(each.forward_batch(batch)) for each in (copy.eval(), model)
            )
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)
    return (
        f"With {cfg_file.name} and {names_file.name}. Read back, it gives the same boxes. Feed it "
        f"RGB in 0..1, {canvas.resize} to {canvas.width}×{canvas.height}."
    )


def _write_safetensors(trained: Trained, out: Path) -> str:
    model = trained.model
    # MoCo's product is its backbone, whose names are torchvision's.
    state = (model.query.backbone if isinstance(model, Moco) else model).state_dict()
    tensors = {name: tensor.contiguous() for name, tensor in state.items()}
    described = {
        "halfstep": __version__,
        "config": trained.config.model_dump(mode="json"),
        "data": trained.facts,
    }
    with atomic_write(out) as partial:
        save_file(tensors, partial, {"format": "pt", METADATA_KEY: json.dumps(described)})
        with _comparing(out):
            torch.testing.assert_close(read_weights(str(partial)).tensors, tensors, rtol=0, atol=0)
    what = "the backbone's" if isinstance(model, Moco) else "all"
    return f"Read back, {what} {len(tensors)} tensors are identical."


@contextmanager
def _comparing(out: Path) -> Iterator[None]:
    try:
        yield
    except AssertionError as difference:
        raise RunError(
            f"{out} was not kept, since it does not match its source:\n{difference}"
        ) from None
