"""Results as HTML that needs no network: the report, a notebook's table and the history page."""

from oloproof.reports.html.pages import history_html, notebook_html, result_html

__all__ = ["history_html", "notebook_html", "result_html"]
