"""The queue and dynamic batching. Nothing here depends on a protocol."""
