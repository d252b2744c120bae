"""Finding, loading and running TensorRT engines. TensorRT and CUDA are imported on first use."""
