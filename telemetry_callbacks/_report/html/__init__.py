"""Draws the report as one page that needs no network."""

from .render import fill_page, notebook_frame

__all__ = ["fill_page", "notebook_frame"]
