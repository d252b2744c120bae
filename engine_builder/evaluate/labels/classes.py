"""Matching the classes of a data set to those of a bundle."""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantrt.console import some
from quantrt.errors import InputError

_UNUSED = "(unused)"  # The gaps in COCO's numbering.
# Pascal VOC and Darknet spell these COCO classes differently.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def used_classes(labels: Sequence[str]) -> list[int]:
    """List the class ids that have a label, skipping the gaps in COCO's numbering."""
    return [class_id for class_id, label in enumerate(labels) if label != _UNUSED]


def match_classes(
    names: Mapping[int, str], labels: Sequence[str], origin: Path, notes: list[str], *, by_order: bool = True
) -> dict[int, int]:
    """Map the data set's class ids to the bundle's. Appends to `notes`.

    Matches by name, and with `by_order` falls back to order if no name contradicts it.
    """
    known = {_plain(labels[class_id]): class_id for class_id in used_classes(labels)}
    exact = {label: class_id for class_id, label in enumerate(labels) if label != _UNUSED}
    matched = {
        own: exact.get(name, known[_plain(name)]) for own, name in names.items() if _plain(name) in known
    }
    missing = [name for own, name in names.items() if own not in matched]
    if not missing:
        return matched
    order = used_classes(labels) if labels else range(len(names))
    in_order = dict(zip(sorted(names), order, strict=False))
    if by_order and len(order) == len(names) and matched.items() <= in_order.items():
        guessed = [own for own in sorted(names) if own not in matched]
        pairs = [f"{names[own]} = {labels[in_order[own]] if labels else in_order[own]}" for own in guessed]
        notes.append(f"Matched classes of '{origin}' by their order, not their names: {some(pairs)}.")
        return in_order
    if not matched:
        raise InputError(
            f"No class of '{origin}' ({some(missing)}) is among the bundle's labels ({some(labels)}). "
            "Rename the classes, or rebuild with their names as the spec's labels."
        )
    notes.append(f"Not scored, as the bundle has no label for them: {some(missing)}.")
    return matched


def _plain(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    plain = "".join(letter for letter in folded if letter not in "_-" and not letter.isspace())
    return _SYNONYMS.get(plain, plain)
