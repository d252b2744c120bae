"""Files for boards that cannot run this package: graphs that their parser takes, and a build script."""
