"""Predict the kernels of a TensorRT engine and the activation bytes that they move, without a GPU."""

from engine_builder.quantize.cost.predict import Cost, NodeCost, predict_cost

__all__ = ["Cost", "NodeCost", "predict_cost"]
