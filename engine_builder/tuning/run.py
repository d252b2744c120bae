"""Build, check and time the candidates, and save the fastest right one."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from engine_builder.checks.targets import Target
from engine_builder.engine.build import DEFAULT_TIMEOUT_S
from engine_builder.engine.settings import with_digests
from engine_builder.engine.store import ensure_engine, prepare_folder
from engine_builder.tuning.candidates import Entry, list_candidates
from engine_builder.tuning.check import Checker
from engine_builder.tuning.result import Trial, Tuning
from engine_builder.tuning.timing import time_turn, turns
from quantrt.bundle import Bundle
from quantrt.console import count, note, track
from quantrt.errors import InputError, MachineError, QuantrtError, VerdictError
from quantrt.files import read_text, write_whole
from quantrt.options import Precision
from quantrt.runtime.cpu import load_onnxruntime
from quantrt.runtime.model import refuse_failed
from quantrt.runtime.select import find_runtime
from quantrt.runtime.tensorrt.backend import BundleBackend
from quantrt.runtime.tensorrt.contexts import gpu_is_lost
from quantrt.runtime.tensorrt.cuda import Stream
from quantrt.runtime.tensorrt.engines import (
    MODULES,
    Builder,
    Engine,
    digest_of,
    engine_folder,
    engine_key,
    save_settings,
    saved_settings,
)
from quantrt.runtime.tensorrt.options import EngineOptions
from quantrt.runtime.tuned import choice_path, forget_choice, save_choice, save_rejection

# Two runs of one engine differ by about this much, so within it the more accurate candidate wins.
_NOISE = 1.03
_NO_INT8 = "This GPU has no INT8 arithmetic."
_TRIALS = TypeAdapter(dict[str, Trial])


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    """The flags of `quantrt tune`."""

    bundle: Path
    data: Path | None = None
    max_samples: int = 128
    thresholds: Sequence[str] = ()
    min_sqnr_db: float | None = None
    batch: int | None = None
    runs: int = 100
    engine_dir: Path | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S
    allow_failed: bool = False


def tune(options: TuneOptions) -> tuple[Tuning, QuantrtError | None]:
    """Tune a bundle. Return the table, and the error to end with if no candidate was chosen."""
    bundle, engine_dir = Bundle.open(options.bundle), options.engine_dir
    if not options.allow_failed:
        refuse_failed(bundle)
    saved = saved_settings(bundle.manifest, engine_dir)
    settings = with_digests(saved, bundle)
    engine_options = EngineOptions.of(bundle.manifest, settings)
    checker = Checker(
        bundle, engine_options, options.data, options.max_samples, options.thresholds, options.min_sqnr_db
    )
    try:
        builder, open_stream = find_runtime()
    except MachineError as error:
        stored = bundle.manifest.predicted_cost
        entries = list_candidates(bundle, settings, Target(stored.target) if stored else Target.PORTABLE)
        listing = Tuning(bundle=str(options.bundle), candidates=[entry.trial for entry in entries])
        return listing, MachineError(f"Nothing was measured: tune on the device that will serve.\n{error}")
    if (folder := engine_folder(engine_dir)).resolve().is_relative_to(bundle.path.resolve()):
        raise InputError(
            f"'{folder}' is inside the bundle, which is never changed. Choose another --engine-dir."
        )
    prepare_folder(folder)
    load_onnxruntime()  # The checks need it, so a failure is reported before the builds.
    if settings != saved:  # A plugin or calibration data has changed.
        save_settings(bundle.manifest, engine_dir, settings)
    entries = list_candidates(bundle, settings, _target(builder))
    return _Session(bundle, builder, open_stream, checker, options, entries).run()


def _target(builder: Builder) -> Target:
    if builder.flavour == "rtx":
        return Target.RTX
    release = tuple(int(part) for part in builder.version.split(".")[:2])
    newest_first = {(11, 0): Target.TRT_11, (10, 0): Target.TRT_10, (8, 6): Target.TRT_8_6}
    return next((target for first, target in newest_first.items() if release >= first), Target.TRT_8_5)


class _Journal:
    """The candidates that an interrupted run finished. Built engines are kept by the engine folder itself."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._trials = _TRIALS.validate_json(read_text(path, "progress file"))
        except (InputError, ValueError):  # There is none, or its work is done again.
            self._trials = {}

    def restore(self, key: str, trial: Trial) -> bool:
        if (earlier := self._trials.get(key)) is not None:
            trial.status, trial.detail, trial.accuracy = earlier.status, earlier.detail, earlier.accuracy
            note(f"Resuming: '{trial.name}' was found {trial.status} before the interrupt.")
        return earlier is not None

    def add(self, key: str, trial: Trial) -> None:
        self._trials[key] = trial.model_copy()
        write_whole(self._path, _TRIALS.dump_json(self._trials))

    def close(self) -> None:
        self._path.unlink(missing_ok=True)


class _Session:
    def __init__(
        self,
        bundle: Bundle,
        builder: Builder,
        open_stream: Callable[[], Stream],
        checker: Checker,
        options: TuneOptions,
        entries: list[Entry],
    ) -> None:
        self._bundle, self._builder, self._open_stream = bundle, builder, open_stream
        self._checker, self._options = checker, options
        self._entries = {entry.trial.name: entry for entry in entries}
        self._engines: dict[str, Engine] = {}
        self._journal = _Journal(choice_path(bundle, builder, options.engine_dir).with_suffix(".tuning"))

    def run(self) -> tuple[Tuning, QuantrtError | None]:
        trials = [entry.trial for entry in self._entries.values()]
        # All builds come first: this process then holds no GPU memory while a builder needs it.
        for entry in self._entries.values():
            self._build(entry)
        batch = self._batch()
        for name in list(self._engines):
            self._check(self._entries[name])
        self._time(batch)
        measured = any(trial.p50_ms is not None for trial in trials)
        gpu = self._builder.gpu
        tuning = Tuning(
            bundle=str(self._options.bundle),
            measured=measured,
            device=f"{gpu.name}, {self._builder}" if gpu else str(self._builder),
            batch=batch if measured else None,
            runs=self._options.runs if measured else None,
            checked_on=self._checker.checked_on,
            check=self._checker.description,
            candidates=trials,
            winner=fastest_right(trials),
        )
        error = self._save(tuning)
        self._journal.close()
        return tuning, error

    def _build(self, entry: Entry) -> None:
        trial = entry.trial
        if trial.status == "skipped":
            return
        if reason := self._why_impossible(entry):
            trial.status, trial.detail = "skipped", reason
            return
        source, options = entry.candidate.resolve(self._bundle)
        key = engine_key(source.manifest, self._builder, options)
        if self._journal.restore(key, trial):
            return
        note(f"Candidate '{trial.name}': {trial.description}")
        try:
            engine, _ = ensure_engine(
                source,
                self._builder,
                options,
                self._options.engine_dir,
                timeout_s=self._options.timeout_s,
                verify=True,
                explain=False,
            )
        except QuantrtError as error:
            trial.status, trial.detail = "failed", str(error)
            self._journal.add(key, trial)
            return
        if engine.record.lacks_int8:
            trial.status, trial.detail = "skipped", _NO_INT8
        else:
            self._engines[trial.name], trial.plan = engine, str(engine.plan_path)

    def _why_impossible(self, entry: Entry) -> str | None:
        if entry.candidate.precision is not Precision.INT8:
            return None
        if any(other.trial.detail == _NO_INT8 for other in self._entries.values()):
            return _NO_INT8
        if entry.candidate.settings.quantization == "explicit":
            return None
        trt = importlib.import_module(MODULES[self._builder.flavour])
        return None if hasattr(trt, "IInt8EntropyCalibrator2") else f"{self._builder} has no implicit INT8."

    def _batch(self) -> int:
        """Return the batch size to time: by default the largest that the server would form."""
        records = [engine.record for engine in self._engines.values()]
        sizes = [min(one.max[0] for one in each.profile.values()) if each.batches else 1 for each in records]
        most, asked = min(sizes, default=None), self._options.batch
        if asked and most and asked > most:
            raise InputError(
                f"--batch is {asked}, but the engines take {count(most, 'input')} at most. "
                f"Lower it, or first run: quantrt engine BUNDLE --max-batch {asked}"
            )
        return asked or most or 1

    def _open(self, name: str) -> BundleBackend:
        return BundleBackend(self._engines[name], self._open_stream)

    def _check(self, entry: Entry) -> None:
        trial = entry.trial
        key = digest_of(self._engines[trial.name].record.plan_sha256, self._checker.key)
        if self._journal.restore(key, trial):
            return
        try:
            with closing(self._open(trial.name)) as engine:
                found = self._checker.check(engine, entry.candidate, needs_proof=entry.needs_proof)
        except MachineError as error:
            self._give_up(trial, error)
            return
        trial.status, trial.detail, trial.accuracy = found
        self._journal.add(key, trial)

    def _time(self, batch: int) -> None:
        """Time wrong candidates too, so that the table shows what their speed would have been."""
        times: dict[str, list[float]] = {name: [] for name in self._engines}
        for name, runs in track(list(turns(list(times), self._options.runs)), "Timing") if times else ():
            if name not in self._engines:
                continue
            feeds = self._checker.timing_feeds(self._engines[name].record, batch)
            try:
                times[name] += time_turn(partial(self._open, name), feeds, runs)
            except MachineError as error:
                self._give_up(self._entries[name].trial, error)
        for name in self._engines:
            trial = self._entries[name].trial
            trial.p50_ms, trial.p95_ms = np.percentile(times[name], [50, 95]).round(4).tolist()

    def _give_up(self, trial: Trial, error: MachineError) -> None:
        """Drop a candidate that cannot run. If it ruined the CUDA context, only a new process can go on."""
        trial.status, trial.detail = "failed", str(error)
        self._journal.add(self._engines.pop(trial.name).record.key, trial)
        if gpu_is_lost():
            raise MachineError(
                f"The candidate '{trial.name}' left the GPU unusable: {str(error).splitlines()[0]}\n"
                "Run the same command again. It resumes without that candidate."
            ) from error

    def _save(self, tuning: Tuning) -> QuantrtError | None:
        place = self._bundle, self._builder, self._options.engine_dir
        if tuning.winner is not None:
            save_choice(*place, self._entries[tuning.winner].candidate)
            return None
        if not tuning.measured:
            return MachineError("No candidate could be built and run, so nothing was changed.")
        forget_choice(*place)  # An earlier winner has just been found wrong, or cannot be checked.
        if self._entries["bundle"].trial.status == "wrong":
            save_rejection(*place)
        return VerdictError(
            "No candidate gave right results, so none was chosen, and the bundle's own plan is used.\n"
            "Check the bundle on this device with: quantrt eval BUNDLE --data IMAGES"
        )


def fastest_right(trials: Sequence[Trial]) -> str | None:
    """Return the first right candidate whose time is within the noise of the fastest right one."""
    times = {one.name: one.p50_ms for one in trials if one.status == "right" and one.p50_ms is not None}
    return next((name for name, ms in times.items() if ms <= _NOISE * min(times.values())), None)
