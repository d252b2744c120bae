"""Graph rewrites. Each mutates its argument, and most return the names of the nodes they changed."""
