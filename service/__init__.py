"""The HTTP server."""

import quantrt  # noqa: F401  # It installs the old import paths.
