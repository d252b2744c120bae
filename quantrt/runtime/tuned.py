"""The choice that `quantrt tune` saved: which of a bundle's candidates serves on this machine."""

from pathlib import Path

from pydantic import BaseModel

from quantrt.bundle import CALIBRATION_CACHE, FLOAT_MODEL, Bundle
from quantrt.console import note, warn
from quantrt.errors import InputError
from quantrt.files import read_text, sha256_of, write_whole
from quantrt.options import Form, Precision
from quantrt.runtime.tensorrt.engines import Builder, digest_of, engine_folder, saved_settings
from quantrt.runtime.tensorrt.machine import ask
from quantrt.runtime.tensorrt.options import EngineOptions, EngineSettings

_REJECTED = ".rejected"


class Candidate(BaseModel, frozen=True):
    """One way to build an engine from a bundle."""

    name: str
    precision: Precision
    settings: EngineSettings
    alternative: str | None = None  # The label of a plan that replaces `model.onnx`.

    def resolve(self, bundle: Bundle, form: Form | None = None) -> tuple[Bundle, EngineOptions]:
        """Return the bundle and the options that identify and build this candidate's engine."""
        if self.alternative is not None:
            bundle = bundle.with_alternative(self.alternative)
        return bundle, EngineOptions.of(bundle.manifest, self.settings, form, self.precision)


class _SavedChoice(BaseModel):
    candidate: Candidate
    # Digests of what was measured. A choice applies only while both are unchanged.
    contents: str
    options: str


def served_engine(
    bundle: Bundle,
    builder: Builder,
    engine_dir: Path | None,
    settings: EngineSettings,
    form: Form | None = None,
    precision: Precision | None = None,
) -> tuple[Bundle, EngineOptions]:
    """Return what to find or build: the tuned choice, unless there is none or a `precision` is asked for."""
    choice = None if precision else _saved_choice(bundle, builder, engine_dir, settings)
    if choice is None:
        if not precision and _was_rejected(bundle, builder, engine_dir):
            warn(
                f"quantrt tune found the results of '{bundle.name}' wrong on this GPU, and no right engine. "
                "Check it with: quantrt eval BUNDLE --data IMAGES"
            )
        return bundle, EngineOptions.of(bundle.manifest, settings, form, precision)
    return choice.resolve(bundle, form)


def save_choice(bundle: Bundle, builder: Builder, engine_dir: Path | None, candidate: Candidate) -> None:
    saved = _SavedChoice(
        candidate=candidate,
        contents=_contents(bundle, candidate),
        options=_options(bundle, saved_settings(bundle.manifest, engine_dir)),
    )
    write_whole(choice_path(bundle, builder, engine_dir), saved.model_dump_json(indent=2).encode() + b"\n")
    choice_path(bundle, builder, engine_dir).with_suffix(_REJECTED).unlink(missing_ok=True)


def save_rejection(bundle: Bundle, builder: Builder, engine_dir: Path | None) -> None:
    """Record that the bundle's own plan is wrong here and that nothing replaces it."""
    write_whole(choice_path(bundle, builder, engine_dir).with_suffix(_REJECTED), b"")


def _was_rejected(bundle: Bundle, builder: Builder, engine_dir: Path | None) -> bool:
    anywhere = any(engine_folder(engine_dir).glob(f"{_model(bundle)}-*{_REJECTED}"))
    return anywhere and choice_path(bundle, builder, engine_dir).with_suffix(_REJECTED).is_file()


def forget_choice(bundle: Bundle, builder: Builder, engine_dir: Path | None) -> None:
    if _was_tuned(bundle, engine_dir):
        choice_path(bundle, builder, engine_dir).unlink(missing_ok=True)


def choice_path(bundle: Bundle, builder: Builder, engine_dir: Path | None) -> Path:
    """One file for each model, spec and machine, so that machines can share an engine folder."""
    if builder.gpu is None:  # A TensorRT-RTX plan runs on any RTX card, but a timing holds for one.
        builder = builder.model_copy(update={"gpu": ask().gpu})
    return engine_folder(engine_dir) / f"{_model(bundle)}-{digest_of(builder.model_dump())}.tuned"


def _was_tuned(bundle: Bundle, engine_dir: Path | None) -> bool:
    return any(engine_folder(engine_dir).glob(f"{_model(bundle)}-*.tuned"))


def _saved_choice(
    bundle: Bundle, builder: Builder, engine_dir: Path | None, settings: EngineSettings
) -> Candidate | None:
    if not _was_tuned(bundle, engine_dir):
        return None
    path, advice = (
        choice_path(bundle, builder, engine_dir),
        "so its own plan is used. Run: quantrt tune BUNDLE",
    )
    if not path.is_file():
        note(f"'{bundle.name}' was tuned for another GPU or TensorRT version, {advice}")
        return None
    try:
        saved = _SavedChoice.model_validate_json(read_text(path, "tuned choice"))
    except (InputError, ValueError):
        warn(f"'{path}' is damaged. '{bundle.name}' counts as not tuned, {advice}")
        return None
    if saved.options != _options(bundle, settings):
        note(f"'{bundle.name}' was tuned with other engine settings or another release of quantrt, {advice}")
    elif saved.contents != _contents(bundle, saved.candidate):
        note(f"'{bundle.name}' has changed since it was tuned, {advice}")
    else:
        return saved.candidate
    return None


def _model(bundle: Bundle) -> str:
    """The spec counts, since the candidates were checked on its decoded results."""
    spec = bundle.manifest.spec
    return digest_of(bundle.manifest.model_sha256, spec and spec.model_dump_json(exclude={"labels"}))


def _options(bundle: Bundle, settings: EngineSettings) -> str:
    return digest_of(EngineOptions.of(bundle.manifest, settings).model_dump())


def _contents(bundle: Bundle, candidate: Candidate) -> str:
    """Hash what the candidate is built from, besides `model.onnx`."""
    manifest, implicit = bundle.manifest, candidate.settings.quantization == "implicit"
    names = [FLOAT_MODEL] * (implicit or candidate.precision != manifest.precision)
    files = [bundle.path / name for name in names + [CALIBRATION_CACHE] * implicit]
    plans = [one.sha256 for one in manifest.alternatives if one.label == candidate.alternative]
    return digest_of(plans, [sha256_of(file) for file in files if file.is_file()])
