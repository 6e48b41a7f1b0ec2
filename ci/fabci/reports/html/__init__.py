"""Render report.html, a single file that works offline.

page.py writes the markup, data.py embeds the results as JSON, and the scripts in assets/ draw them.
This package imports only results, model and the heat map of reports.
"""

from fabci.reports.html.page import render_html

__all__ = ["render_html"]
