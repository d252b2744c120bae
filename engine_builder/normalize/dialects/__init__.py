"""Readers that turn each way of spelling quantization into a float graph plus ranges."""
