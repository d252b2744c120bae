"""Static checks of what each TensorRT release accepts and runs in INT8."""
