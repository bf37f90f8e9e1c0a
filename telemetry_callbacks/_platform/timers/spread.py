"""Each timer's seconds across the ranks, and their text in Megatron's layout."""

from __future__ import annotations

import msgspec

from ..._core.text import printable

_NAME_WIDTH = 48


class RankTimes(msgspec.Struct, array_like=True):
    """One rank's seconds by timer, as it sends them to a gather."""

    seconds: dict[str, float]
    wants_every_rank: bool


class RankSpread(msgspec.Struct, array_like=True):
    """A timer's least and most seconds across the ranks, and each rank's if those were asked for."""

    least: float
    most: float
    by_rank: dict[int, float]


def combine(shares: dict[int, bytes]) -> bytes:
    """Combine the ranks' encoded times into encoded spreads.

    One rank runs it for all, so that the others need not each read every share.
    """
    decoder = msgspec.msgpack.Decoder(RankTimes)
    decoded = {rank: decoder.decode(shares[rank]) for rank in sorted(shares)}
    every_rank = any(share.wants_every_rank for share in decoded.values())
    spreads: dict[str, RankSpread] = {}
    for rank, share in decoded.items():
        include(spreads, rank, share.seconds, every_rank)
    return msgspec.msgpack.encode(spreads)


def decode(combined: bytes | None) -> dict[str, RankSpread]:
    return {} if combined is None else msgspec.msgpack.decode(combined, type=dict[str, RankSpread])


def include(spreads: dict[str, RankSpread], rank: int, seconds: dict[str, float], every_rank: bool) -> None:
    """Add one rank's times. Doing it twice changes nothing, and a timer that has not run is left out."""
    for name, value in seconds.items():
        if value <= 0:
            continue
        spread = spreads.get(name)
        if spread is None:
            spread = spreads[name] = RankSpread(value, value, {})
        elif value < spread.least:
            spread.least = value
        elif value > spread.most:
            spread.most = value
        if every_rank:
            spread.by_rank[rank] = value


def render(spreads: dict[str, RankSpread], option: str, normalizer: float) -> str | None:
    if not spreads:
        return None
    unit = normalizer / 1000
    if option == "all":
        lines = ["times across ranks (ms):"]
        for name, spread in spreads.items():
            lines.append(f"  {printable(name)}:")
            lines += (f"     rank {r:2d}: {value / unit:.2f}" for r, value in sorted(spread.by_rank.items()))
        return "\n".join(lines)
    lines = [f"{'max' if option == 'max' else '(min, max)'} time across ranks (ms):"]
    for name, spread in spreads.items():
        most = f"{spread.most / unit:.2f}"
        figures = most if option == "max" else f"({spread.least / unit:.2f}, {most})"
        lines.append(f"    {printable(name) + ' ':.<{_NAME_WIDTH}}: {figures}")
    return "\n".join(lines)
