"""The folder that a job leaves. It is replaced whole, so all in it comes from one run."""

import shutil
from contextlib import suppress
from pathlib import Path

from engine_builder.ci.options import JobOptions
from engine_builder.ci.reports import as_junit, as_markdown
from engine_builder.ci.result import JobResult
from engine_builder.ci.store import BUNDLE, copy_bundle
from quantrt.bundle import ENGINES, Bundle
from quantrt.errors import InputError
from quantrt.runtime.tensorrt.engines import Engine

RESULT, SUMMARY, JUNIT = "result.json", "summary.md", "junit.xml"


def check_places(options: JobOptions) -> None:
    build = options.build
    given = [path for path in (build.model, build.calib, build.config, build.cache) if path]
    try:
        out, cache_dir = options.out.resolve(), options.cache_dir.resolve()
        for path in (out, cache_dir, *given):
            path.exists()  # Raises for a name that is too long.
        inside = [path for path in (*given, options.cache_dir, Path()) if path.resolve().is_relative_to(out)]
        in_bundle = [path for path in (out, cache_dir) if path.is_relative_to(options.source.resolve())]
    except (OSError, RuntimeError) as error:  # A name that is too long, or a loop of links.
        raise InputError(f"Cannot use a path: {error}. Check the paths given.") from error
    if inside:
        raise InputError(f"Writing '{options.out}' would delete '{inside[0]}'. Choose another --out.")
    if in_bundle:
        raise InputError(f"'{in_bundle[0]}' is inside '{options.source}'. Choose a place outside it.")


def refuse_to_replace(out: Path) -> None:
    """Only nothing, an empty folder or an earlier job's folder may be replaced."""
    if not out.exists():
        return
    with suppress(OSError, ValueError):
        names = {entry.name for entry in out.iterdir()}
        if names:
            JobResult.model_validate_json((out / RESULT).read_bytes())
        if names <= {RESULT, SUMMARY, JUNIT, BUNDLE, ENGINES}:
            return
    raise InputError(
        f"'{out}' holds files that quantrt ci did not write, so it is left alone. Choose another --out."
    )


def write_output(folder: Path, result: JobResult, bundle: Bundle | None, engine: Engine | None) -> None:
    if bundle:
        copy_bundle(bundle.path, folder / BUNDLE)
    if engine:
        (folder / ENGINES).mkdir()
        for file in engine.plan_path.parent.glob(f"{engine.record.key}.*"):
            shutil.copyfile(file, folder / ENGINES / file.name)
    (folder / SUMMARY).write_text(as_markdown(result, bundle), encoding="utf-8")
    (folder / JUNIT).write_bytes(as_junit(result))
    (folder / RESULT).write_text(result.model_dump_json(indent=2) + "\n", encoding="utf-8")
