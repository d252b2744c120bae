"""Support for boards too old to run this package: graphs that their parser accepts, and a build script."""
