"""report.html: one file that works offline."""

from fabci.reports.html.page import render_html

__all__ = ["render_html"]
