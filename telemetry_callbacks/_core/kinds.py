"""Recognises the objects of other libraries without importing those libraries."""

from __future__ import annotations


def is_a(thing: object, class_name: str) -> bool:
    """Whether `thing` is an instance of a class with that name."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)
