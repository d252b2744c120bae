"""Export a bundle as a model in a Triton repository."""
