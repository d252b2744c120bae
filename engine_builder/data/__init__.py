"""Calibration and evaluation samples, read from images, videos and arrays."""
