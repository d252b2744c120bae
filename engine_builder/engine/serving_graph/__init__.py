"""The graph that an engine is built from: `model.onnx`, plus rewrites for serving and for one TensorRT."""
