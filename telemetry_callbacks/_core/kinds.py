"""Recognises the objects of other libraries without importing those libraries."""

from __future__ import annotations


def is_a(thing: object, *class_names: str) -> bool:
    """Whether `thing` is an instance of a class with one of those names."""
    return any(kind.__name__ in class_names for kind in type(thing).__mro__)
