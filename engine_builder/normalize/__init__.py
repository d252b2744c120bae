"""Converting a model in any quantization dialect to a `FloatModel`."""
