"""The result as one HTML file that needs no network."""

from oloproof.reports.html.page import result_html

__all__ = ["result_html"]
