"""List the engines that a bundle can give, with their predicted cost."""

from dataclasses import dataclass

from engine_builder.checks.targets import Target
from engine_builder.engine.alternatives import unpacked
from engine_builder.engine.serving_graph.unequalize import remove_equalization
from engine_builder.engine.settings import with_digests
from engine_builder.ir.load import load_graph
from engine_builder.quantize.cost.summary import predicted_cost
from engine_builder.tuning.result import Trial
from quantrt.bundle import CALIBRATION_CACHE, FLOAT_MODEL, Bundle
from quantrt.bundle.manifest import PredictedCost
from quantrt.errors import InputError
from quantrt.options import Precision
from quantrt.runtime.tensorrt.options import EngineSettings
from quantrt.runtime.tuned import Candidate

_IMPLICIT_ONLY = {"implicit", "calibrator", "calib", "ranges_sha256"}


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    trial: Trial
    # No earlier check vouches for its accuracy, so it needs a `pass` of its own to win.
    needs_proof: bool = False


def list_candidates(bundle: Bundle, settings: EngineSettings, target: Target) -> list[Entry]:
    """Return the candidates, the one expected to be most accurate first.

    `settings` are those saved by `quantrt engine`, which every candidate keeps.
    """
    manifest = bundle.manifest
    explicit = EngineSettings.model_validate(settings.model_dump(exclude=_IMPLICIT_ONLY))

    def entry(name: str, description: str, precision: Precision, *, needs_proof: bool = False) -> Entry:
        candidate = Candidate(name=name, precision=precision, settings=explicit)
        return Entry(candidate, Trial(name=name, description=description, precision=precision), needs_proof)

    own = entry("bundle", f"the bundle's {manifest.precision.upper()} plan", manifest.precision)
    # An FP32 build asked for more than FP16, and a source with Q/DQ is another model without them.
    unproven = manifest.precision is Precision.FP32 or bool(set(manifest.source.dialects) - {"float"})
    half = entry("fp16", "no INT8", Precision.FP16, needs_proof=unproven)
    if manifest.precision is not Precision.INT8:
        entries = [own] if manifest.precision is Precision.FP16 else [own, half]
    else:
        others = [_alternative(one.label, explicit) for one in manifest.alternatives]
        plans = sorted([own, *others], key=lambda one: one.candidate.name != "more-accurate")
        for one in plans:
            one.trial.predicted_cost = _predicted_cost(bundle, one.candidate, target)
            if settings.dla_core is not None:
                one.trial.status, one.trial.detail = (
                    "skipped",
                    "The saved settings use DLA, which takes no Q/DQ.",
                )
        entries = [half, *plans]
    has_cache = manifest.precision is Precision.INT8 and (bundle.path / CALIBRATION_CACHE).is_file()
    if has_cache or settings.calibrator:
        implicit = settings.model_copy(update={"implicit": True})
        implicit = with_digests(implicit if settings.quantization == "explicit" else settings, bundle)
        candidate = Candidate(name="cache", precision=Precision.INT8, settings=implicit)
        trial = Trial(name="cache", description="implicit INT8", precision=Precision.INT8)
        entries.append(Entry(candidate, trial, needs_proof=True))
    return entries


def _alternative(label: str, settings: EngineSettings) -> Entry:
    candidate = Candidate(name=label, precision=Precision.INT8, settings=settings, alternative=label)
    return Entry(candidate, Trial(name=label, description="another INT8 plan", precision=Precision.INT8))


def _predicted_cost(bundle: Bundle, candidate: Candidate, target: Target) -> PredictedCost | None:
    """Return the stored prediction if it is for `target`, and otherwise make one."""
    source = bundle.with_alternative(candidate.alternative) if candidate.alternative else bundle
    stored = source.manifest.predicted_cost
    if stored is not None and stored.target == target:
        return stored
    try:
        with unpacked(source) as plan:
            graph, baseline = load_graph(plan.model_path), load_graph(bundle.path / FLOAT_MODEL)
    except InputError:
        return None  # The build reports the damaged file.
    remove_equalization(baseline)
    return predicted_cost(graph, target, bundle.manifest.sample_shapes, baseline)
