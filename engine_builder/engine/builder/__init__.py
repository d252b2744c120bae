"""The child process that calls TensorRT's builder."""
