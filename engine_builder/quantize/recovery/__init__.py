"""Accuracy recovery: equalization, bias correction, weight rounding and fallback to float."""
