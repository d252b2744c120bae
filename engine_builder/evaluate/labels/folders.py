"""Read each image's class from the name of its folder, as torchvision's ImageFolder does."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from engine_builder.evaluate.labels.classes import match_classes
from engine_builder.evaluate.labels.data import GroundTruth, absolute, common_folder
from quantrt.errors import InputError


def read_class_folders(
    given: Path | None, images: Sequence[Path], labels: Sequence[str], notes: list[str]
) -> GroundTruth[int] | None:
    """Read the classes of the given images. Returns None if their folders are not named after classes.

    Only if `given` says where the class folders are may they be matched to the labels by their order.
    """
    root = absolute(given) if given else common_folder(images)
    if not given and all(absolute(image).parent == root for image in images):
        root = root.parent  # The folder of a single class.
    folders = {
        image: absolute(image).relative_to(root).parts[0]
        for image in images
        if root in absolute(image).parent.parents
    }
    if not folders:
        return None
    # Folders that --max-samples leaves without an image still have their place in the order.
    beside = [each.name for each in root.iterdir() if each.is_dir()] if given else []
    names = sorted({*folders.values(), *(name for name in beside if not name.startswith((".", "__MACOSX")))})
    try:
        matched = match_classes(dict(enumerate(names)), labels, root, notes, by_order=given is not None)
    except InputError:
        if given:
            raise
        return None
    classes = {names[own]: class_id for own, class_id in matched.items()}
    readers = {image: partial(_class_of, classes[name]) for image, name in folders.items() if name in classes}
    return GroundTruth("class folders", root, readers)


def _class_of(class_id: int, shown_hw: tuple[int, int]) -> int:
    return class_id
