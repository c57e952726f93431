"""The geometry of bars and charts. Templates draw them in SVG, since the CSP forbids inline styles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

Formatter = Callable[[float], str]

NEARLY_FULL = 0.8
# The grid that a chart's line is drawn on. The browser stretches it to fit.
WIDTH, HEIGHT = 1000, 100
GRID_LINES = 4


def plain(number: float) -> str:
    """To two decimals, or to as many as keep a small amount from reading as none."""
    decimals = min(1 - math.floor(math.log10(number)), 6) if 0 < number < 0.01 else 2
    return f"{number:,.{decimals}f}".rstrip("0").rstrip(".")


def size(megabytes: float) -> str:
    for unit, factor in (("TB", 1024**2), ("GB", 1024)):
        if megabytes >= factor:
            amount = megabytes / factor
            return f"{plain(round(amount, 1 if amount < 100 else 0))} {unit}"
    return f"{plain(round(megabytes))} MB"


@dataclass(frozen=True)
class Bar:
    name: str
    title: str
    used: float
    limit: float
    formatter: Formatter = plain

    @property
    def share(self) -> float:
        if not self.used:
            return 0
        return self.used / self.limit if self.limit else math.inf

    @property
    def percent(self) -> int:
        """Rounded up, so that any usage is visible."""
        return math.ceil(min(self.share, 1) * 100)

    @property
    def tone(self) -> str:
        return "over" if self.share > 1 else "nearly" if self.share >= NEARLY_FULL else ""

    @property
    def used_text(self) -> str:
        return self.formatter(self.used)

    @property
    def used_figure(self) -> str:
        """The amount used, without its unit if the limit has the same one."""
        figure, _, unit = self.used_text.partition(" ")
        return figure if not self.used or self.limit_text.endswith(unit) else self.used_text

    @property
    def limit_text(self) -> str:
        return self.formatter(self.limit)


@dataclass(frozen=True)
class Tick:
    percent: float
    text: str


@dataclass(frozen=True)
class Chart:
    title: str
    peak: str
    line: str
    area: str
    levels: list[Tick]
    times: list[Tick]
    limit: Tick | None
    # A strip for each period, with the text that shows on hover.
    strips: list[Tick]
    strip_percent: float


def _axis_max(highest: float, formatter: Formatter) -> float:
    """The lowest axis maximum whose grid lines fall on round numbers."""
    step = max(math.ceil(highest / GRID_LINES), 1)
    if formatter is size:
        return float(2 ** math.ceil(math.log2(step)) * GRID_LINES)
    unit = 10 ** math.floor(math.log10(step))
    return float(
        next(unit * each for each in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if unit * each >= step) * GRID_LINES
    )


def _paths(values: Sequence[float | None], top: float) -> tuple[str, str]:
    """Steps, with a gap where nothing was measured."""
    line, area, step = "", "", WIDTH / len(values)
    for index, value in enumerate(values):
        if value is None:
            continue
        left, right, level = (
            f"{each:.1f}" for each in (index * step, (index + 1) * step, HEIGHT * (1 - value / top))
        )
        joined = index > 0 and values[index - 1] is not None
        line += f"V{level}H{right}" if joined else f"M{left} {level}H{right}"
        area += f"V{level}H{right}" if joined else f"M{left} {HEIGHT}V{level}H{right}"
        if index + 1 == len(values) or values[index + 1] is None:
            area += f"V{HEIGHT}Z"
    return line, area


def chart(
    title: str,
    values: Sequence[float | None],
    *,
    start: datetime,
    period: timedelta,
    formatter: Formatter = plain,
    limit: float | None = None,
) -> Chart:
    """One value for each period from `start`."""
    peak = max((value for value in values if value is not None), default=0)
    # A limit far above the use would flatten the line to nothing.
    shown_limit = limit if limit and limit <= peak * 3 else None
    top, span = _axis_max(max(peak, shown_limit or 0), formatter), period * len(values)
    clock = "%H:%M" if span <= timedelta(days=2) else "%b %d"
    parts = 7 if span == timedelta(days=7) else 6
    return Chart(
        title,
        formatter(peak),
        *_paths(values, top),
        levels=[
            Tick(100 - 100 * n / GRID_LINES, formatter(top * n / GRID_LINES)) for n in range(GRID_LINES + 1)
        ],
        times=[Tick(round(100 * n / parts, 2), f"{start + span * n / parts:{clock}}") for n in range(parts)],
        limit=Tick(round(100 - 100 * shown_limit / top, 2), formatter(shown_limit)) if shown_limit else None,
        strips=[
            Tick(
                round(100 * n / len(values), 2), f"{start + period * n:%b %d, %H:%M} UTC: {formatter(value)}"
            )
            for n, value in enumerate(values)
            if value is not None
        ],
        strip_percent=round(100 / len(values), 2),
    )
