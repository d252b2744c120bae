"""Read class names from text, CSV, JSON and YAML label files."""

import csv
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantrt.console import advice
from quantrt.errors import InputError
from quantrt.files import read_text

_SETS = Path(__file__).parent / "label_sets"
_MAX_CLASS_ID = 99_999
_NUMBERED = re.compile(r"""\{?["']?([0-9]{1,9})["']?(?:\s*[:,;=]\s*|[.)]?\s+)(\S.*)""")
_QUOTED = re.compile(r"""(["'])[^"']*\1""")
_HEADERS = {"name", "names", "label", "labels", "class", "classes", "class_name", "category", "display_name"}
_ID_HEADERS = {"id", "index", "class_id", "label_id", "category_id"}
_PLAIN = "Write one class name on each line."


def read_labels(name: str, folder: Path) -> list[str]:
    """Read a built-in label set, or a label file relative to `folder`."""
    sets = {path.stem: path for path in sorted(_SETS.glob("*.txt"))}
    # pathlib's forms of these two raise on an unknown user and on a name that is too long.
    path = sets.get(name, folder / os.path.expanduser(name))  # noqa: PTH111
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(
            f"Label file '{name}' not found in '{folder}', and no built-in set has that name."
            f"{advice(name, sets)}"
        )
    text = read_text(path, "label file")
    try:
        labels = _parse(text, path.suffix.lower())
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"Cannot read the label file '{path}': {error}. {_PLAIN}") from error
    if not labels:
        raise InputError(f"The label file '{path}' is empty. {_PLAIN}")
    return labels


def labels_from(value: Any) -> list[str]:
    """Convert a list of names, or a mapping between ids and names, to labels. Raises ValueError."""
    if isinstance(value, Mapping) and value:
        if all(type(each) is int for each in value.values()):
            return _order_by_id([(class_id, name) for name, class_id in value.items()])
        if all(re.fullmatch("[0-9]{1,9}", str(key)) for key in value):
            # Keras' ImageNet index pairs each name with its WordNet id.
            return _order_by_id(
                [(int(k), v[-1] if isinstance(v, list) and v else v) for k, v in value.items()]
            )
    if isinstance(value, list):
        return _order_by_id(list(enumerate(value)))
    raise ValueError("it holds neither a list of names nor a table of ids and names")


def _order_by_id(pairs: list[tuple[int, Any]]) -> list[str]:
    """Order names by class id. An id with no name is labelled with its number."""
    names: dict[int, str] = {}
    for class_id, name in pairs:
        if not 0 <= class_id <= _MAX_CLASS_ID or class_id in names:
            raise ValueError(f"the id {class_id} comes twice, or is not from 0 to {_MAX_CLASS_ID}")
        if type(name) not in (str, int) or not str(name).strip():
            raise ValueError(f"class {class_id} has no name")
        names[class_id] = " ".join(str(name).split())
    return [names.get(class_id, str(class_id)) for class_id in range(max(names, default=-1) + 1)]


def _parse(text: str, suffix: str) -> list[str]:
    if suffix == ".json" or re.match(r'\s*[\[{]\s*"', text):
        value = json.loads(text)
        keys = ("id2label", "names", "labels", "classes")
        return labels_from(
            next(
                (value[k] for k in keys if isinstance(value, dict) and isinstance(value.get(k), list | dict)),
                value,
            )
        )
    if suffix in (".yaml", ".yml"):
        if not (names := yaml_names(text)):
            raise ValueError("it has no list under 'names:'")
        return names
    if suffix == ".pbtxt":
        raise ValueError("the ids of a TensorFlow label map may count from 0 or 1 in the model's outputs")
    is_table = suffix in (".csv", ".tsv")
    lines = _content_lines(text, is_table)
    if is_table and lines:
        return _table(lines)
    numbered = [
        found for line in lines if (found := _NUMBERED.fullmatch(line)) and not _QUOTED.fullmatch(line)
    ]
    # "20 km/h" and "30 km/h" are names, so ids must start where ids do.
    if len(numbered) == len(lines) > 1 and int(numbered[0][1]) <= 1:
        _check_numbers_are_ids(numbered)
        return _order_by_id([(int(found[1]), _unquoted(found[2].rstrip(",}"))) for found in numbered])
    if (
        len(lines) == 1 and len(lines[0]) > 1 and re.search("[;,\t]", lines[0])
    ):  # DeepStream's classifiers, or one pasted row.
        lines = [name for name in re.split(";" if ";" in lines[0] else "[,\t]", lines[0]) if name.strip()]
    return labels_from([_unquoted(re.sub(r"^n[0-9]{8}\s+", "", line)) for line in lines])


def _content_lines(text: str, is_table: bool) -> list[str]:
    """Drop comments and a spreadsheet's empty rows. A lone sign is a class, as in character recognition."""
    lines = [line.strip() for line in text.split("\n")]
    if "#" in lines and any(re.match(r"#\s", line) for line in lines):
        raise ValueError(
            f"line {lines.index('#') + 1} is '#', which may be a class or an empty comment. "
            'Remove the comments, or write the class as "#" in quotes'
        )
    return [
        line
        for line in lines
        if (re.search(r"[^\s,;]", line) or (len(line) == 1 and not is_table)) and not re.match(r"#\s", line)
    ]


def _check_numbers_are_ids(numbered: list[re.Match[str]]) -> None:
    """Refuse lines like '90 degrees', where only a space follows a number that makes a poor id."""
    if any(found.string[found.end(1) : found.start(2)].strip(" ") for found in numbered):
        return
    names, largest = {found[2] for found in numbered}, max(int(found[1]) for found in numbered)
    if 3 * len(names) <= 2 * len(numbered) or largest >= 2 * len(numbered):
        number, name = numbered[-1].groups()
        raise ValueError(
            f"in '{number} {name[:40]}', the number may be a class id or a part of the name. Put each name "
            f"in quotes to keep it whole, or mark ids with a colon, as in '{number}: {name[:40]}'"
        )


def _unquoted(name: str) -> str:
    name = name.strip()
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"" else name


def _table(lines: list[str]) -> list[str]:
    if declared := re.fullmatch("sep=(.)", lines[0]):  # Excel's first line.
        lines = lines[1:]
    delimiter = declared[1] if declared else max(",;\t|", key="".join(lines[:2]).count)
    rows = [
        [cell.strip() for cell in row]
        for row in csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    ]
    has_ids = False
    for start, row in enumerate(rows[:5], start=1):
        header = [cell.lower().replace(" ", "_") for cell in row]
        ids, names = (
            [i for i, cell in enumerate(header) if cell in known] for known in (_ID_HEADERS, _HEADERS)
        )
        if names or ids:
            has_ids = bool(ids)
            rows = [[cell for i in ids[:1] + names[-1:] for cell in each[i : i + 1]] for each in rows[start:]]
            break
    rows = [[cell for cell in row if cell] for row in rows]
    if has_ids and any(len(row) != 2 for row in rows):
        raise ValueError("a row lacks its id or its name")
    if all(len(row) == 2 and re.fullmatch(r"[0-9]{1,9}(\.0+)?", row[0]) for row in rows):
        return _order_by_id([(int(float(class_id)), name) for class_id, name in rows])
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return labels_from([cell for row in rows for cell in row])
    raise ValueError("its columns are not 'id' and 'name'")


def yaml_names(text: str) -> list[str]:
    """Return the `names` of a YOLO dataset file, or an empty list. Raises ValueError."""
    return labels_from(yaml_fields(text).get("names", []))


def yaml_fields(text: str) -> dict[str, Any]:
    """Parse a YOLO dataset file, with every value as text. Raises ValueError."""
    import yaml

    text = re.sub(r"[^\S\n]", " ", text.expandtabs(2))  # YAML allows only plain spaces as indentation.
    try:
        fields = yaml.load(text, yaml.BaseLoader)  # As plain text, or a class called "no" would be False.
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from error
    return fields if isinstance(fields, dict) else {}
