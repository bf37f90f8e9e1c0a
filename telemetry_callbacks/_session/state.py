"""What a checkpoint keeps of its run. Only plain types, so that it loads with `weights_only`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from .._core.records import Carried
from .naming import usable

STATE_VERSION = 1


@dataclass(frozen=True)
class Restored:
    """What a checkpoint told of its run: the name, and the totals up to the save."""

    run_name: str | None
    carried: Carried | None


def to_state(run_name: str, carried: Carried | None) -> dict[str, Any]:
    state = {"version": STATE_VERSION, "run_name": str.__str__(run_name), "carried": carried}
    # The round trip leaves exact built-in types, whatever subclasses went in.
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(state))
    return {key: value for key, value in plain.items() if value is not None}


def from_state(state: Mapping[str, Any]) -> Restored:
    """Read a checkpoint's state. Whatever cannot be understood is left out: a checkpoint must always load."""
    carried = None
    if state.get("version") == STATE_VERSION:
        try:
            carried = msgspec.convert(state.get("carried"), Carried)
        except msgspec.ValidationError:
            carried = None
    return Restored(usable(state.get("run_name")), carried)
