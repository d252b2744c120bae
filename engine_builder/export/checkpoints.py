"""Load checkpoints as tensors only, since a pickle can run arbitrary code."""

import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from engine_builder.export.request import explained, require
from quantrt.errors import InputError

# Where training scripts put the weights, the averaged ones first.
_KEYS = ("state_dict_ema", "state_dict", "model_state_dict", "model")
# What DataParallel, torch.compile and Lightning put before every name.
_PREFIXES = ("module.", "_orig_mod.", "model.")
_UNUSED = ("num_batches_tracked", "aux_classifier.", "AuxLogits.", "aux1.", "aux2.")
_FORCE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_RESAVE = "Where it was trained, save it again with torch.save(model.state_dict(), PATH)."


def load_weights(model: Any, path: Path, fix: str) -> None:
    """Load a checkpoint into `model`. `fix` is appended to the error if the keys do not match."""
    state, wanted = _read(path), model.state_dict()
    for prefix in _PREFIXES * 2:
        if all(key.startswith(prefix) for key in state) and not state.keys() & wanted.keys():
            torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, prefix)
    with explained(f"load the weights '{path}' into the model", fix):
        report = model.load_state_dict(state, strict=False)
    for problem, keys in (("lacks", report.missing_keys), ("has no place for", report.unexpected_keys)):
        if keys := [key for key in keys if not any(part in key for part in _UNUSED)]:
            who = "The checkpoint" if problem == "lacks" else "The model"
            raise InputError(
                f"The weights '{path}' do not fit. {who} {problem} '{keys[0]}' ({len(keys)} in all).\n{fix}"
            )


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file '{path}'. Give --weights a checkpoint.")
    with explained(f"read the weights '{path}'", "Check that the file is complete."):
        if path.suffix == ".safetensors":
            require("safetensors")
            from safetensors.torch import load_file

            return load_file(path)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"'{path}' is not a checkpoint of tensors alone, and unpickling objects could run any code. "
                f"{_RESAVE}"
            ) from error
    if isinstance(state, Mapping):
        state = next((state[key] for key in _KEYS if isinstance(state.get(key), Mapping)), state)
    if not isinstance(state, Mapping) or not state or not all(isinstance(key, str) for key in state):
        raise InputError(f"'{path}' holds no state dict. {_RESAVE}")
    return state


@contextmanager
def weights_only() -> Iterator[None]:
    """Force `weights_only=True` in loaders that call torch.load without it."""
    before = os.environ.get(_FORCE)
    os.environ[_FORCE] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_FORCE]
        else:
            os.environ[_FORCE] = before
