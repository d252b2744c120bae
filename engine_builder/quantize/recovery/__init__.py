"""Winning back the accuracy that plain INT8 loses. Every choice is made by structure or measurement."""
