"""The verdict for people: `report.html`, and Markdown for CI."""
