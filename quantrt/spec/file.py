"""Read and write spec files: TOML over a preset, with labels as a list, a file or a built-in set."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from quantrt.console import advice, note
from quantrt.errors import InputError, describe_invalid
from quantrt.files import read_text
from quantrt.spec import Spec
from quantrt.spec.labels import read_labels
from quantrt.vision.decoders.decoded import Boxes
from quantrt.vision.preprocess import Preprocess
from quantrt.vision.tasks import decoder_class

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PRESETS = Path(__file__).parent / "presets"
_LINE_WIDTH = 110
_CROP_KEYS = ("resize", "crop_fraction", "antialias")

Table = dict[str, Any]


@dataclass(frozen=True)
class SpecDraft:
    """A spec that has not been fitted to a model yet.

    A preset's labels and image size are only defaults for its family; the model's own take precedence.
    """

    spec: Spec
    usual_labels: list[str]
    usual_size_hw: tuple[int, int] | None
    # Names of inputs or outputs that mark the family. They settle a tie between presets in a search.
    usual_names: tuple[str, ...] = field(default=(), kw_only=True)


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def spec_beside(model: Path) -> Path:
    """Return the path where `quantrt export` writes a model's spec, and `quantrt build` looks for it."""
    return model.with_suffix(".spec.toml")


def given_spec(model: Path, config: Path | None, preset: str | None) -> SpecDraft | None:
    """Read the spec from `config` or `preset`, or else from the file next to the model, if there is one."""
    if config or preset:
        return read_spec(config, preset)
    if not model.name or not (beside := spec_beside(model)).is_file():
        return None
    note(f"Using the spec '{beside}'.")
    return read_spec(beside)


def read_spec(config: Path | None = None, preset: str | None = None, *, where: str = "") -> SpecDraft:
    """Read and validate a spec file, a preset, or both. `where` names the source in errors."""
    own = _read_toml(config) if config else {}
    where = where or (f"the spec '{config}'" if config else f"the preset '{preset}'")
    if config and not own and not preset:
        raise InputError(f"The spec '{config}' is empty. Name a preset in it, or see docs/specs.md.")
    named = own.pop("preset", None)
    if preset and named is not None and preset != named:
        raise InputError(f"--preset is '{preset}', but {where} says '{named}'. Drop one of them.")
    base = _read_preset(preset or named) if preset or named is not None else {}
    usual_labels = _read_labels(base.pop("labels", []), _PRESETS)
    usual_size, usual_names = base.pop("size", None), tuple(base.pop("tensor_names", ()))
    fields = _merge(base, own)
    if config:
        fields["labels"] = _read_labels(fields.get("labels", []), config.parent)
    _check_keys(fields, where)
    try:
        spec = Spec.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"In {where}, {describe_invalid(error)}. See docs/specs.md.") from error
    return SpecDraft(
        _with_background(spec),
        usual_labels,
        tuple(usual_size) if usual_size else None,
        usual_names=usual_names,
    )


def spec_text(spec: Table) -> str:
    """Format a spec as TOML, with floats rounded to seven digits and long lists one item per line."""
    import tomlkit  # Only writers pay for the import.

    document = tomlkit.document()
    document.update(sorted(_rounded(spec).items(), key=lambda item: isinstance(item[1], dict)))
    for key, value in document.items():
        if isinstance(value, tomlkit.items.Array):
            value.multiline(len(f"{key} = {value.as_string()}") > _LINE_WIDTH)
    return tomlkit.dumps(document)


def holds_spec(path: Path, text: str) -> bool:
    """Return whether the file has the same keys and values as the TOML `text`, whatever its layout."""
    try:
        return _read_toml(path) == tomllib.loads(text)
    except InputError:
        return False


def _with_background(spec: Spec) -> Spec:
    """Apply what the labels say about the background: its column of scores, or that it has no name."""
    if spec.task == "segmentation" and len(spec.labels) == 1:
        return spec.model_copy(update={"labels": ["background", *spec.labels]})
    names = [label.strip("_<>[] ").lower() for label in spec.labels]
    if isinstance(spec.decoder, Boxes) and spec.decoder.background_class is None and "background" in names:
        decoder = spec.decoder.model_copy(update={"background_class": names.index("background")})
        return spec.model_copy(update={"decoder": decoder})
    return spec


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _read_toml(path: Path) -> Table:
    text = read_text(path, "spec")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Shown escaped, because a pasted no-break space or curly quote looks right.
        place = re.search(r"at line (\d+)", str(error))
        line = " in " + ascii(text.split("\n")[int(place[1]) - 1][:80]) if place else ""
        raise InputError(f"The spec '{path}' is not valid TOML: {error}{line}. See docs/specs.md.") from error


def _read_preset(name: object) -> Table:
    if name not in preset_names():
        raise InputError(f"There is no preset '{name}'.{advice(str(name), preset_names())}")
    return _read_toml(_PRESETS / f"{name}.toml")


def _merge(base: Table, own: Table) -> Table:
    if _overrides_crop(base, own):
        kept = {key: value for key, value in base["preprocess"].items() if key not in _CROP_KEYS}
        base = {**base, "preprocess": kept}
    merged = {**base, **own}
    for key, table in own.items():
        inherited = base.get(key)
        # Another decoder type has other keys, so it inherits none.
        if isinstance(table, dict) and inherited and table.get("type") in (None, inherited.get("type")):
            merged[key] = {**inherited, **table}
    return merged


def _overrides_crop(base: Table, own: Table) -> bool:
    """A classifier preset's crop does not apply to a spec that resizes or decodes in another way."""
    tables: dict[str, Table] = {key: table for key, table in own.items() if isinstance(table, dict)}
    preprocess, decoder = tables.get("preprocess", {}), tables.get("decoder", {})
    if base.get("preprocess", {}).get("resize") != "center_crop":
        return False
    if "resize" in preprocess:
        return preprocess["resize"] not in ("center_crop", "stretch_crop")
    return decoder.get("type") not in (None, base["decoder"]["type"])


def _read_labels(value: Any, folder: Path) -> Any:
    return read_labels(value, folder) if isinstance(value, str) else value


def _check_keys(fields: Table, where: str) -> None:
    for title in ("preprocess", "decoder"):
        if not isinstance(fields.get(title, {}), dict):
            raise InputError(f"In {where}, '{title}' is wrong: write it as a table, [{title}].")
    models: dict[str, type[BaseModel]] = {"": Spec, "preprocess": Preprocess}
    if (decoder := fields.get("decoder")) is not None:
        try:
            models["decoder"] = decoder_class(decoder.get("type"))
        except ValueError as error:
            # A missing type may come from a misspelled 'preset', which is the better thing to report.
            if "type" in decoder or set(fields) <= set(Spec.model_fields):
                raise InputError(f"In {where}, {error}.") from error
    known = {title: list(model.model_fields) for title, model in models.items()}
    known[""].append("preset")
    for title, model in models.items():
        table = fields.get(title, {}) if title else fields
        for key, value in table.items():
            name = f"{title}.{key}".lstrip(".")
            if key not in known[title]:
                raise InputError(f"In {where}, the key '{name}' is unknown.{_key_advice(key, title, known)}")
            # Validation would read true as the number 1.
            if _holds_boolean(value) and model.model_fields[key].annotation is not bool:
                raise InputError(f"In {where}, '{name}' is wrong: it cannot be true or false.")


def _holds_boolean(value: object) -> bool:
    return any(map(_holds_boolean, value)) if isinstance(value, list) else isinstance(value, bool)


def _key_advice(key: str, title: str, known: dict[str, list[str]]) -> str:
    if key.lower().endswith(("size", "imgsz", "shape")) and key != "resize":
        return " Set height and width under [preprocess]."
    home = next((other for other, keys in known.items() if key in keys), None)
    if home is None:
        return advice(key, known[title])
    return f" It belongs {f'under [{home}]' if home else 'at the top, before any [table]'}."
