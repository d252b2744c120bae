"""Write one model's folder in a Triton repository, atomically."""

import os
import re
import shutil
from pathlib import Path

from engine_builder.engine.triton.config import config_text
from engine_builder.engine.triton.models import TritonModel
from quantrt.bundle import Bundle, staged_folder
from quantrt.bundle.manifest import Manifest
from quantrt.errors import InputError
from quantrt.vision.tasks import task_of

CONFIG, LABELS, RECORD, VERSION = "config.pbtxt", "labels.txt", "quantrt.json", "1"
_FILES = {"onnxruntime": "model.onnx", "tensorrt": "model.plan"}
_OWN = {CONFIG, LABELS, RECORD, VERSION, *(f"{VERSION}/{name}" for name in _FILES.values())}
_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def model_folder(repository: Path, name: str, bundle: Bundle) -> Path:
    """Validate and return the model's folder. Call it before a long engine build, to fail early."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f"'{name}' cannot name a model, whose name is part of a URL. "
            "Pass --name with letters, digits, '_', '-' and '.'."
        )
    if os.path.lexists(repository) and not os.path.isdir(repository):  # noqa: PTH112
        raise InputError(f"'{repository}' is not a folder. Choose another --out.")
    folder = repository / name
    if Path(os.path.realpath(folder)).is_relative_to(bundle.path.resolve()):
        raise InputError(f"'{folder}' is in the bundle, which is never changed. Choose another --out.")
    _refuse_to_replace(folder)
    return folder


def write_model(folder: Path, model: TritonModel, manifest: Manifest) -> None:
    """Write the model file, its config, its labels and its spec to `folder`."""
    spec = manifest.spec
    labels = spec.labels if spec else []
    names_scores = spec is not None and task_of(spec.decoder).outputs_class_scores and bool(labels)
    config = config_text(model, LABELS if names_scores else None)
    with staged_folder(folder, _refuse_to_replace) as staging:
        (staging / VERSION).mkdir()
        shutil.copyfile(model.file, staging / VERSION / _FILES[model.backend])
        (staging / CONFIG).write_text(config, encoding="ascii")
        if labels:
            (staging / LABELS).write_bytes("".join(f"{label}\n" for label in labels).encode())
        # Triton neither prepares images nor decodes outputs, so its clients need the spec.
        fields = {"model_sha256", "precision", "inputs", "outputs", "spec", "accuracy", "versions"}
        own = {"precision": model.precision, "accuracy": model.accuracy or manifest.accuracy}
        record = manifest.model_copy(update=own)
        (staging / RECORD).write_text(record.model_dump_json(indent=1, include=fields), encoding="utf-8")


def _refuse_to_replace(folder: Path) -> None:
    if not os.path.exists(folder):  # noqa: PTH110
        return
    held = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    if not folder.is_dir() or (held and RECORD not in held):
        raise InputError(
            f"'{folder}' was not written by quantrt triton, so it is left alone. Choose another --name."
        )
    if foreign := sorted(held - _OWN):
        raise InputError(
            f"'{folder}' also holds '{foreign[0]}', which would be deleted. "
            "Move it out, or choose another --name."
        )
