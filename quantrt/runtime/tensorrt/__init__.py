"""Find, load and run TensorRT engines. TensorRT and CUDA are imported on first use."""
