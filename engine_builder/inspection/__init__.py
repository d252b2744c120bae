"""`quantrt inspect`: what a TensorRT release will do with a model, and what its errors mean."""
