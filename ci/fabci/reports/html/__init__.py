"""Render report.html, a single file that works offline.

page.py writes the markup, data.py embeds the results as JSON, and the scripts in assets/ draw them.
This package imports results, model and those parts of reports that arrange results.
"""

from fabci.reports.html.page import render_html

__all__ = ["render_html"]
