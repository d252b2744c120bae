"""Rewrites that keep a graph's meaning. Each returns the names of the nodes that it changed."""
