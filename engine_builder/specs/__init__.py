"""Finding a model's spec, and checking it against the model."""
