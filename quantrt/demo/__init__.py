"""Two small sample models, the generated scenes that they recognize, and their training code."""
