"""The intermediate representation: loading, editing, running and comparing graphs, and `FloatModel`."""
