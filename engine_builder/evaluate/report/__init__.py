"""Accuracy reports: `report.html`, and Markdown for CI."""
