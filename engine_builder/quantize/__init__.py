"""Where Q/DQ pairs go, which scales they get, and the portable graph that results."""
