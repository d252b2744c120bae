"""Wrappers that give a model the interface that exporters need: tensors in, tensors out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from quantrt.errors import InputError


def noise(shape: Sequence[int], seed: int = 0) -> Any:
    return torch.rand(tuple(shape), generator=torch.Generator().manual_seed(seed))


def example_image(size_hw: tuple[int, int]) -> Any:
    return noise((1, 3, *size_hw))


def named_tensors(result: Any, name: str = "") -> dict[str, Any]:
    """Flatten a nested result to tensors, named by their keys and indices."""
    if isinstance(result, torch.Tensor):
        return {name or "output": result.dequantize() if result.is_quantized else result}
    if isinstance(result, Mapping):
        parts = [(f"{name}_{key}" if name else str(key), value) for key, value in result.items()]
    elif isinstance(result, list | tuple):
        parts = [(f"{name or 'output'}_{index}", value) for index, value in enumerate(result)]
    elif result is None:
        parts = []
    else:
        raise InputError(
            f"The model returns a {type(result).__name__}. Wrap it in a module that returns tensors."
        )
    return {key: tensor for part, value in parts for key, tensor in named_tensors(value, part).items()}


class Flat(torch.nn.Module):  # type: ignore[misc]
    """The root module of every export. Returns a flat tuple of tensors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def train(self, mode: bool = True) -> "Flat":
        # Exporters call this, and graphs from torch.export refuse it.
        return self

    def state_dict(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        # The exporter calls detach() on every entry, and quantized layers also store types and schemes.
        entries: dict[str, Any] = super().state_dict(*arguments, **options)
        for name in [name for name, value in entries.items() if not isinstance(value, torch.Tensor)]:
            del entries[name]  # In place: a parent reads its own dictionary, not what is returned.
        return entries

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(named_tensors(self.model(*inputs)).values())


class Fields(torch.nn.Module):  # type: ignore[misc]
    """Selects fields of a model's result, to drop auxiliary heads and hidden states."""

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, pixels: Any) -> dict[str, Any]:
        result = self.model(pixels)
        return {name: result[name] for name in self.names}
