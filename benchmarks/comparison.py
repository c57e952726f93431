"""Compares a run with an earlier one. Only ratios to a peer are judged: times follow the machine."""

from pathlib import Path

import msgspec

from runtimes.base.tools import SetupError

RECORDED = Path(__file__).with_name("results.json")
# Ratios vary by up to about this much between runs on a shared machine.
TOLERANCE = 0.25


class _Series(msgspec.Struct):
    name: str


class _Row(msgspec.Struct):
    own: _Series
    peer: _Series | None
    ratio: float | None


class _Report(msgspec.Struct):
    rows: list[_Row]


Ratios = dict[tuple[str, str], float]


def ratios_in(path: Path) -> Ratios:
    try:
        rows = msgspec.json.decode(path.read_bytes(), type=_Report).rows
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except msgspec.MsgspecError as error:
        raise SetupError(f"{path} is not a stockade-bench.json: {error}") from None
    return {(row.own.name, row.peer.name): row.ratio for row in rows if row.peer and row.ratio}


def compare(earlier: Ratios, now: Ratios) -> tuple[str, bool]:
    """A table, and whether any ratio has regressed."""
    if not (shared := [key for key in now if key in earlier]):
        raise SetupError("The two runs have no ratio in common. Use the same names, peers and --scale.")
    worse = {key for key in shared if now[key] > earlier[key] * (1 + TOLERANCE)}
    lines = ["| Work | Peer | Earlier ratio | Now | Change |", "|---" * 5 + "|"]
    for key in now:
        was, change = "", "not measured before"
        if key in earlier:
            was, change = f"{earlier[key]:.2f}", f"{now[key] / earlier[key] - 1:+.0%}"
        verdict = ", **regressed**" if key in worse else ""
        lines.append(f"| {key[0]} | {key[1]} | {was} | {now[key]:.2f} | {change}{verdict} |")
    return "\n".join(lines), bool(worse)
