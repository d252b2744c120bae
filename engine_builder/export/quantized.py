"""Prepare quantized PyTorch modules for export."""

from typing import Any

import torch

from quantrt.errors import InputError


class FrozenQuantizer(torch.nn.Module):  # type: ignore[misc]
    """A FakeQuantize with its trained scales as constants. Exact."""

    def __init__(self, scale: Any, zero_point: Any, axis: int | None, limits: tuple[int, int]) -> None:
        super().__init__()
        self.register_buffer("scale", scale.detach().float().flatten())
        self.register_buffer("zero_point", zero_point.detach().float().round().int().flatten())
        self.axis, self.limits = axis, limits
        self.per_tensor = float(self.scale[0]), int(self.zero_point[0])

    def forward(self, values: Any) -> Any:
        # ONNX has whole 8-bit ranges only, so a narrower one becomes a clamp.
        whole = (-128, 127) if self.limits[0] < 0 else (0, 255)
        if self.axis is None:
            scale, zero_point = self.per_tensor
            if self.limits == (0, 127):  # The exporter spells this one out by itself.
                whole = self.limits
            if self.limits != whole:
                values = values.clamp(*((limit - zero_point) * scale for limit in self.limits))
            return torch.fake_quantize_per_tensor_affine(values, scale, zero_point, *whole)
        if self.limits != whole:
            shape = [-1 if axis == self.axis else 1 for axis in range(values.dim())]
            low, high = (((limit - self.zero_point) * self.scale).reshape(shape) for limit in self.limits)
            values = torch.minimum(torch.maximum(values, low), high)
        return torch.fake_quantize_per_channel_affine(values, self.scale, self.zero_point, self.axis, *whole)


def _is_a(module: Any, kind: str) -> bool:
    # By name, because torch.ao and torchao each have their own classes.
    return any(base.__name__ == kind for base in type(module).__mro__)


def stop_observers(module: Any, name: str = "") -> None:
    """Disable the observers, so that the example input does not change the trained ranges."""
    if _is_a(module, "FakeQuantizeBase"):
        seen = getattr(module.activation_post_process, "min_val", None)
        unseen = seen is not None and not (seen.numel() and torch.isfinite(seen).all())
        if unseen and module.fake_quant_enabled[0] and bool((module.scale == 1).all()):
            module.register_forward_pre_hook(lambda *_: _refuse_untrained(name))
        module.disable_observer()
    elif _is_a(module, "UniformQuantizationObserverBase"):
        raise InputError(
            f"'{name}' is an observer: the model was prepared for quantization, but not converted. "
            "Call convert, convert_fx or convert_pt2e first, or export the float model."
        )
    else:
        for child_name, child in module.named_children():
            stop_observers(child, f"{name}.{child_name}".lstrip("."))


def _refuse_untrained(name: str) -> None:
    raise InputError(
        f"The quantizer '{name}' has seen no data, so it has no range. Train the model, or give --weights."
    )


def freeze_quantizers(module: Any) -> None:
    """Replace each fake quantizer with constants. Run the model once first: fused ones update only then."""
    for name, child in list(module._modules.items()):  # named_children skips a child's second name.
        if _is_a(child, "FakeQuantizeBase"):
            setattr(module, name, _frozen(child, name))
        elif child is not None:
            freeze_quantizers(child)
    if _is_a(module, "ReferenceQuantizedModule") and module.weight_qscheme is not None:
        axis = int(module.weight_axis) if module.weight_scale.numel() > 1 else None
        limits = (-128, 127) if module.weight_dtype in (torch.qint8, torch.int8) else (0, 255)
        quantizer = FrozenQuantizer(module.weight_scale, module.weight_zero_point, axis, limits)
        module.get_weight = lambda: quantizer(module.weight)


def _frozen(quantizer: Any, name: str) -> Any:
    if not quantizer.fake_quant_enabled[0]:
        return torch.nn.Identity()
    low, high = quantizer.quant_min, quantizer.quant_max
    if low < -128 or high > (127 if low < 0 else 255):
        raise InputError(f"The quantizer '{name}' has the range {low} to {high}. INT8 needs 8 bits or fewer.")
    axis = quantizer.ch_axis if quantizer.scale.numel() > 1 else None
    return FrozenQuantizer(quantizer.scale, quantizer.zero_point, axis, (low, high))
