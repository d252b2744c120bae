"""Passes that convert each quantization dialect to a float graph plus ranges."""
