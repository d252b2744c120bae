"""Sockets, request bodies, access control, replies and errors."""
