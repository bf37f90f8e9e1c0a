"""Finds the ids that pad and end sequences, in a job's collators, datasets, tokenizers and models."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..._core.kinds import is_a

_PAD_NAMES = ("pad_token_id", "pad_id", "pad_idx", "pad_index", "padding_idx")
_END_NAMES = ("eos_token_id", "eos_id", "eos_idx", "eos_index", "eot_token")


class SpecialTokens(NamedTuple):
    """The pad id and the end-of-sequence ids, as far as they are known."""

    pad: int | None = None  # if it is among `ends`, it may also be a real token
    ends: tuple[int, ...] = ()
    has_chat_template: bool = False  # so an end may be that of a turn, and not of a sequence

    def filled_from(self, other: SpecialTokens) -> SpecialTokens:
        """Take from `other` what these lack."""
        return SpecialTokens(
            other.pad if self.pad is None else self.pad,
            self.ends or other.ends,
            self.has_chat_template or other.has_chat_template,
        )


def find_special_tokens(owners: Iterable[Any]) -> SpecialTokens:
    """Give the first pad id and the first end-of-sequence ids that `owners` name."""
    found = SpecialTokens()
    for owner in owners:
        for look_up in _holders(owner):
            pads, ends = _ids(look_up, _PAD_NAMES), _ids(look_up, _END_NAMES)
            named = SpecialTokens(pads[0] if pads else None, ends, bool(look_up("chat_template")))
            found = found.filled_from(named)
            if found.pad is not None and found.ends:
                return found
    return found


def _ids(look_up: Callable[[str], Any], names: tuple[str, ...]) -> tuple[int, ...]:
    for value in map(look_up, names):
        ids = value if type(value) is list else [value]
        if ids and all(type(each) is int for each in ids):
            return tuple(ids)
    return ()


def _holders(owner: Any) -> Iterator[Callable[[str], Any]]:
    """Yield functions that look up a name on `owner` or in what it holds.

    Only a tokenizer's or a configuration's properties are run.
    """
    owner = getattr(owner, "__self__", owner)  # a collate function may be a method
    is_model = is_a(owner, "Module") and hasattr(owner, "modules")
    for each in owner.modules() if is_model else [owner]:
        held = {**vars(type(each)), **getattr(each, "__dict__", {})}
        if type(each).__name__ == "partial":
            held |= each.keywords
        known = [held[name] for name in ("tokenizer", "config") if held.get(name) is not None]
        for named in [each] if "Tokenizer" in type(each).__name__ else known:
            yield lambda name, named=named: getattr(named, name, None)  # type: ignore[misc]
        yield held.get
