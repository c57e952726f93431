"""Taking samples in turns, and summing them up."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Step = Callable[[], object]
MAX_ERRORS_KEPT = 3


class Missing(Exception):
    """A peer cannot be run here. The message says how to get it."""


@dataclass
class Series:
    """`work` is timed in milliseconds, and `before` and `after` are not."""

    name: str
    work: Step = lambda: None
    before: Step = lambda: None
    after: Step = lambda: None
    samples: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def take(self) -> None:
        try:
            self.before()
            began = time.perf_counter()
            self.work()
            self.samples.append((time.perf_counter() - began) * 1000)
            self.after()
        except Exception as error:
            self.errors.append(repr(error)[:300])

    def summary(self, *, first_apart: bool) -> dict[str, Any]:
        rest = self.samples[1:] if first_apart and len(self.samples) > 1 else self.samples
        return {
            "name": self.name,
            "runs": len(rest),
            "first": self.samples[0] if first_apart and self.samples else None,
            "p50": statistics.median(rest) if rest else None,
            "p95": statistics.quantiles(rest, n=20, method="inclusive")[-1] if len(rest) > 1 else None,
            "failures": len(self.errors),
            "errors": self.errors[:MAX_ERRORS_KEPT],
        }


def in_turns(rounds: int, *series: Series | Missing) -> None:
    """One more than `rounds`, since the first finds every cache cold and is told apart."""
    present = [each for each in series if isinstance(each, Series)]
    for number in range(rounds + 1):
        for each in present if number % 2 else reversed(present):
            each.take()


@dataclass(frozen=True)
class Mark:
    """What is aimed for: a `ratio` to the peer, a `margin` over it, or a `most` of the p50 or the p95."""

    kind: str
    limit: float

    def reading(self, own: dict[str, Any], peer: dict[str, Any] | None) -> float | None:
        if self.kind.startswith("most"):
            return own[self.kind.removeprefix("most ")]
        if not (peer and peer["p50"] and own["p50"] is not None):
            return None
        return float(own["p50"] / peer["p50"] if self.kind == "ratio" else own["p50"] - peer["p50"])


def row(
    own: Series,
    peer: Series | Missing | None = None,
    mark: Mark | None = None,
    *,
    unit: str = "ms",
    first_apart: bool = True,
) -> dict[str, Any]:
    ours = own.summary(first_apart=first_apart)
    theirs = peer.summary(first_apart=first_apart) if isinstance(peer, Series) else None
    reading = mark.reading(ours, theirs) if mark else None
    return {
        "unit": unit,
        "own": ours,
        "peer": theirs,
        "peer_missing": str(peer) if isinstance(peer, Missing) else None,
        "ratio": Mark("ratio", 0).reading(ours, theirs),
        "mark": mark and vars(mark),
        "met": None if reading is None or mark is None else reading <= mark.limit and not own.errors,
    }


def reading(name: str, value: float) -> Series:
    return Series(name, samples=[value])
