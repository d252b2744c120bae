"""Q/DQ placement, calibration, accuracy recovery, and writing the portable INT8 graph."""
