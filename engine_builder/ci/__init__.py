"""`quantrt ci`: the engine-build job, independent of any CI system."""
