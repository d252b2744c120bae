"""`quantrt engine`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from quantrt.cli.flags import EngineDirFlag
from quantrt.console import note, say, say_json
from quantrt.errors import InputError, MachineError
from quantrt.options import Calibrator, Choice, EngineChoice, Form, Precision

if TYPE_CHECKING:
    from quantrt.bundle import Bundle
    from quantrt.runtime.tensorrt.engines import Builder, Engine
    from quantrt.runtime.tensorrt.options import EngineSettings


class BuilderChoice(Choice):
    AUTO = "auto"
    TENSORRT = "tensorrt"
    RTX = "rtx"


class FormChoice(Choice):
    IMAGES = "images"
    PICTURES = "pictures"  # The released spelling of "images".
    TENSORS = "tensors"


def engine(
    bundle: Annotated[Path, Argument(help="Bundle folder written by 'quantrt build'.")],
    choice: Annotated[
        BuilderChoice, Option("--engine", help="auto uses TensorRT on a GPU, otherwise TensorRT-RTX.")
    ] = BuilderChoice.AUTO,
    engine_dir: EngineDirFlag = None,
    form: Annotated[
        FormChoice | None,
        Option(help="Engine input (default: images, if the bundle has a decoder)."),
    ] = None,
    precision: Annotated[
        Precision | None, Option(help="Precision for a comparison engine; serve does not use it.")
    ] = None,
    max_batch: Annotated[
        int | None, Option(min=1, max=4096, help="Maximum batch size (default: 8 for images).")
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=MIN,OPT,MAX", help="Shape range of a dynamic input, such as 1x3x640x640."),
    ] = None,
    workspace: Annotated[
        int | None,
        Option(
            min=1, max=1 << 30, metavar="MIB", help="Workspace (default and limit: half the free memory)."
        ),
    ] = None,
    plugin: Annotated[list[Path] | None, Option(help="TensorRT plugin library to load.")] = None,
    implicit: Annotated[
        bool, Option("--implicit", help="Use implicit quantization (TensorRT 10 and older).")
    ] = False,
    dla: Annotated[int | None, Option(min=0, metavar="CORE", help="Run on this DLA core.")] = None,
    calibrator: Annotated[Calibrator | None, Option(help="Run this TensorRT calibrator on --calib.")] = None,
    calib: Annotated[
        Path | None, Option(help="Data for --calibrator, or for scales missing from the cache.")
    ] = None,
    defaults: Annotated[
        bool, Option("--defaults", help="Discard the saved settings and the tuned choice.")
    ] = False,
    verify: Annotated[bool, Option(help="On a GPU, compare the outputs with ONNX Runtime's.")] = True,
    timeout: Annotated[
        int, Option(min=1, max=100_000, metavar="MINUTES", help="Time limit for the build.")
    ] = 120,
    as_json: Annotated[bool, Option("--json", help="Print the engine's record as JSON.")] = False,
) -> None:
    """Build or reuse the TensorRT engine for this machine. Settings are saved for serve and predict."""
    from engine_builder.engine.settings import parse_shapes
    from engine_builder.engine.store import ensure_engine
    from quantrt.bundle import Bundle
    from quantrt.runtime.tensorrt.engines import save_settings
    from quantrt.runtime.tensorrt.options import EngineOptions, EngineSettings
    from quantrt.runtime.tuned import forget_choice, served_engine

    opened = Bundle.open(bundle)
    given = EngineSettings(
        max_batch=max_batch,
        shapes=parse_shapes(shape or [], opened.manifest),
        workspace_mib=workspace,
        plugins=dict.fromkeys(map(str, plugin or []), ""),
        implicit=implicit,
        dla_core=dla,
        calibrator=calibrator,
        calib=str(calib.absolute()) if calib else None,
    )
    settings, changed = _resolve_settings(opened, engine_dir, given, forget=defaults)
    options = EngineOptions.of(opened.manifest, settings, Form[form.name] if form else None, precision)
    builder, source = _builder(choice, bundle), opened
    if not defaults:
        source, options = served_engine(opened, builder, engine_dir, settings, options.form, precision)
    found, reused = ensure_engine(source, builder, options, engine_dir, timeout_s=60 * timeout, verify=verify)
    if changed:
        save_settings(opened.manifest, engine_dir, settings)
    if defaults:
        forget_choice(opened, builder, engine_dir)
    _show(found, reused, as_json)


def _resolve_settings(
    bundle: "Bundle", engine_dir: Path | None, given: "EngineSettings", *, forget: bool
) -> tuple["EngineSettings", bool]:
    """Return the settings to build with, and whether they must be saved."""
    from engine_builder.engine.settings import with_digests
    from quantrt.runtime.tensorrt.engines import engine_folder, saved_settings
    from quantrt.runtime.tensorrt.options import EngineSettings

    if (folder := engine_folder(engine_dir)).resolve().is_relative_to(bundle.path.resolve()):
        raise InputError(
            f"'{folder}' is inside the bundle, which is never changed. Choose another --engine-dir."
        )
    if forget or given != EngineSettings():
        return with_digests(given, bundle), True
    saved = saved_settings(bundle.manifest, engine_dir)
    if listed := saved.model_dump_json(exclude_defaults=True, exclude={"ranges_sha256"})[1:-1]:
        note(f"Using the settings given earlier ({listed}). --defaults forgets them.")
    settings = with_digests(saved, bundle)
    return settings, settings != saved


def _builder(choice: BuilderChoice, bundle: Path) -> "Builder":
    from engine_builder.engine.choose import FINISH_ON_DEVICE, choose_builder

    builder = choose_builder(EngineChoice(choice.value))
    if builder is None:
        raise MachineError(
            "This machine cannot build an engine: it needs a GPU with TensorRT, or TensorRT-RTX.\n"
            f"{FINISH_ON_DEVICE} quantrt engine {shlex.quote(bundle.resolve().name)}"
        )
    return builder


def _show(found: "Engine", reused: bool, as_json: bool) -> None:
    from engine_builder.engine import describe_engine

    if as_json:
        say_json({**found.record.model_dump(mode="json"), "plan": str(found.plan_path), "reused": reused})
    else:
        say(f"{'Reused' if reused else 'Built'} {found.plan_path}")
        say(describe_engine(found.record))
