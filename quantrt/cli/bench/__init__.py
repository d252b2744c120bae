"""`quantrt bench`: per-stage latency and throughput."""
