"""What the readers of labels give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Truth(Generic[T]):
    format: str
    path: Path
    # Image -> its labels, given its height and width as shown. Images that are not here are not scored.
    pictures: Mapping[Path, Callable[[tuple[int, int]], T]]
