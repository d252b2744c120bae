"""The graph that an engine is built from: `model.onnx`, plus what helps only our server or one TensorRT."""
