"""Interleaved sampling and summary statistics."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

Step = Callable[[], object]
MAX_ERRORS_KEPT = 3


class PeerUnavailable(Exception):
    """A peer cannot be run here. The message says how to get it."""


def _nothing() -> None:
    pass


@dataclass
class Series:
    """`work` is timed in milliseconds, and `before` and `after` are not."""

    name: str
    work: Step = _nothing
    before: Step = _nothing
    after: Step = _nothing
    samples: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    per_round: int = 1

    def take(self) -> None:
        try:
            self.before()
            began = time.perf_counter()
            self.work()
            self.samples.append((time.perf_counter() - began) * 1000)
            self.after()
        except Exception as error:
            self.errors.append(repr(error)[:300])

    def summary(self, *, separate_first: bool) -> dict[str, Any]:
        rest = (separate_first and self.samples[self.per_round :]) or self.samples
        return {
            "name": self.name,
            "runs": len(rest),
            "first": self.samples[0] if separate_first and self.samples else None,
            "p50": statistics.median(rest) if rest else None,
            "p95": statistics.quantiles(rest, n=20, method="inclusive")[-1] if len(rest) > 1 else None,
            "failures": len(self.errors),
            "errors": self.errors[:MAX_ERRORS_KEPT],
        }


class Burst(Series):
    """Each round starts all of `works` at once, and each of them gives a sample."""

    def __init__(self, name: str, works: list[Step], before: Step = _nothing, after: Step = _nothing) -> None:
        super().__init__(name, before=before, after=after)
        self._parts = [Series(name, work, samples=self.samples, errors=self.errors) for work in works]
        self.per_round = len(works)

    def take(self) -> None:
        self.before()
        with ThreadPoolExecutor(len(self._parts)) as threads:
            list(threads.map(Series.take, self._parts))
        self.after()


def interleave(rounds: int, *series: Series | PeerUnavailable) -> None:
    """Run `rounds` rounds after one warm-up round, which is reported separately."""
    present = [each for each in series if isinstance(each, Series)]
    for number in range(rounds + 1):
        for each in present if number % 2 else reversed(present):
            each.take()


@dataclass(frozen=True)
class Target:
    """A `ratio` or `ratio p95` to the peer, a `margin` over it, or a bound: `most p50` or `most p95`."""

    kind: str
    limit: float

    def reading(self, own: dict[str, Any], peer: dict[str, Any] | None) -> float | None:
        if self.kind.startswith("most"):
            return own[self.kind.removeprefix("most ")]
        at = "p95" if self.kind == "ratio p95" else "p50"
        if not (peer and peer[at] and own[at] is not None):
            return None
        return float(own[at] - peer[at] if self.kind == "margin" else own[at] / peer[at])


def row(
    own: Series,
    peer: Series | PeerUnavailable | None = None,
    target: Target | None = None,
    *,
    unit: str = "ms",
    separate_first: bool = True,
) -> dict[str, Any]:
    ours = own.summary(separate_first=separate_first)
    theirs = peer.summary(separate_first=separate_first) if isinstance(peer, Series) else None
    reading = target.reading(ours, theirs) if target else None
    return {
        "unit": unit,
        "own": ours,
        "peer": theirs,
        "peer_missing": str(peer) if isinstance(peer, PeerUnavailable) else None,
        "ratio": reading
        if target and target.kind == "ratio p95"
        else Target("ratio", 0).reading(ours, theirs),
        "mark": target and vars(target),
        "met": None if reading is None or target is None else reading <= target.limit and not own.errors,
    }


def measurement(name: str, value: float) -> Series:
    return Series(name, samples=[value])
