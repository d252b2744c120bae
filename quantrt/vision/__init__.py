"""Image decoding, preprocessing and output decoding, shared by calibration, evaluation and serving."""
