"""Images in, boxes and masks out: one implementation for calibration, scoring and serving."""
