"""The report of a fit, built from its record: HTML, Markdown, JSON and pictures. No torch."""
