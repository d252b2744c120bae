"""What each TensorRT release accepts and runs in INT8, stated once and read from the graph alone."""
