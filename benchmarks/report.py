"""A run's results as Markdown and as a plot."""

import math
from html import escape
from typing import Any

Json = dict[str, Any]

_LEFT, _WIDTH, _LINE, _TOP = 430, 420, 24, 44
_TICKS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _times(series: Json, unit: str) -> str:
    if series["p50"] is None:
        return "failed"
    spread = f" ({_number(series['p95'])})" if series["p95"] is not None else ""
    return f"{_number(series['p50'])}{spread} {unit}".strip()


def _target(row: Json) -> str:
    if not (target := row["mark"]):
        return ""
    limit = f"{target['limit']:g}"
    goal = {
        "ratio": f"{limit}x",
        "ratio p95": f"{limit}x at p95",
        "margin": f"{limit} {row['unit']} more",
        "most p95": f"p95 {limit}",
    }.get(target["kind"], limit)
    return goal + {True: ", met", False: ", **missed**", None: ""}[row["met"]]


def table(rows: list[Json]) -> str:
    lines = [
        "| Work | p50 (p95) | First | Runs, failed | Peer | Its p50 (p95) | Ratio | Target |",
        "|---" * 8 + "|",
    ]
    for row in rows:
        own, peer, unit = row["own"], row["peer"], row["unit"]
        cells = (
            own["name"],
            _times(own, unit),
            _number(own["first"]),
            f"{own['runs']}, {own['failures']}",
            peer["name"] if peer else "not run" if row["peer_missing"] else "",
            _times(peer, unit) if peer else "",
            f"{row['ratio']:.2f}" if row["ratio"] is not None else "",
            _target(row),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def markdown(report: Json) -> str:
    rows = report["rows"]
    notes = [row["peer_missing"] for row in rows if row["peer_missing"]]
    notes += [
        f"{each['name']}: {error}"
        for row in rows
        for each in (row["own"], row["peer"])
        if each
        for error in each["errors"]
    ]
    setting = [
        f"- {name.replace('_', ' ').capitalize()}: {value}" for name, value in report["setting"].items()
    ]
    return "\n\n".join(filter(None, ["\n".join(setting), table(rows), *dict.fromkeys(notes)])) + "\n"


def _x(ratio: float) -> float:
    least, most = math.log(_TICKS[0]), math.log(_TICKS[-1])
    return round(_LEFT + _WIDTH * min(1, max(0, (math.log(max(ratio, 1e-9)) - least) / (most - least))), 1)


def plot(report: Json) -> str:
    """Each ratio as a bar from 1, on a logarithmic scale, with its target."""
    rows = [row for row in report["rows"] if row["ratio"] is not None]
    bottom = _TOP + _LINE * len(rows)
    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    parts.append(
        f'<text x="{_LEFT}" y="18">Stockade / peer: lower is better. A black tick is the target.</text>'
    )
    for tick in _TICKS:
        parts.append(
            f'<path d="M{_x(tick)} {_TOP - 12}V{bottom}" stroke="{"#666" if tick == 1 else "#ddd"}"/>'
        )
        parts.append(f'<text x="{_x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}x</text>')
    for number, row in enumerate(rows):
        y, (start, end) = _TOP + _LINE * number, sorted((_x(1), _x(row["ratio"])))
        colour = {True: "#2a7f62", False: "#c8553d", None: "#8a94a6"}[row["met"]]
        label = escape(f"{row['own']['name']} / {row['peer']['name']}".replace("`", ""))
        parts.append(f'<text x="{_LEFT - 12}" y="{y + 8}" text-anchor="end">{label}</text>')
        parts.append(
            f'<rect x="{start}" y="{y - 4}" width="{max(1, end - start):.1f}" height="15" fill="{colour}"/>'
        )
        parts.append(f'<text x="{_LEFT + _WIDTH + 12}" y="{y + 8}">{row["ratio"]:.2f}</text>')
        if row["mark"] and row["mark"]["kind"].startswith("ratio"):
            parts.append(f'<path d="M{_x(row["mark"]["limit"])} {y - 7}v21" stroke="#000" stroke-width="2"/>')
    size = f'width="{_LEFT + _WIDTH + 60}" height="{bottom + 28}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
