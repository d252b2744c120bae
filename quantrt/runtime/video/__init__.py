"""Video files and cameras. Decoding, writing and tracking need the `video` extra."""
