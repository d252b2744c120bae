"""Finding, loading and reloading bundles, and the jobs that run on them."""
