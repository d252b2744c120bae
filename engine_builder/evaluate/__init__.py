"""Comparing a bundle with its source: the accuracy gate, labelled scores and the report."""
