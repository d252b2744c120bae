"""`quantrt inspect`: predict what a TensorRT release does with a model, and explain its errors."""
