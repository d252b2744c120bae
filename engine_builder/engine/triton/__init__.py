"""`quantrt triton`: a bundle as a model of a Triton repository."""
