"""Activation statistics, and the ranges chosen from them."""
