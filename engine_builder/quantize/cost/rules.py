"""What each generation of TensorRT fuses, as seen in engines recorded on real GPUs."""

from dataclasses import dataclass, replace

from engine_builder.checks.targets import LIMITS, Target

# TensorRT's fused INT8 attention kernels exist for these sizes only.
ATTENTION_HEAD_SIZES = (16, 32, 64)
MAX_ATTENTION_TOKENS = 512


@dataclass(frozen=True)
class Rules:
    generation: str
    # An INT8 layer absorbs any activation, such as SiLU. Otherwise only ReLU and Clip.
    fuses_activations: bool = True
    # Q and DQ join a pointwise kernel that also reads or writes float.
    pointwise_converts: bool = False
    # An INT8 image is padded to this many channels.
    image_vector: int = 4
    # An INT8 depthwise Conv followed by SiLU and Q fails to build (TensorRT issue 3385).
    rejects_depthwise_activation: bool = False
    # Assume the fusions that no recording confirms or rules out.
    optimistic: bool = False

    def best_case(self) -> "Rules":
        return replace(self, optimistic=True, pointwise_converts=True)


def rules_for(target: Target) -> Rules:
    """The portable target is predicted as TensorRT 10, which fuses as the recorded 8.x engines do."""
    release = LIMITS[target].tensorrt
    if release >= (11, 0):
        return Rules("TensorRT 11", fuses_activations=False, pointwise_converts=True, image_vector=32)
    if target is Target.PORTABLE or release >= (10, 0):
        return Rules("TensorRT 10")
    return Rules("TensorRT 8", rejects_depthwise_activation=release == (8, 5))
