"""Calibration caches: tables of activation scales, as TensorRT and ONNX Runtime write them."""
