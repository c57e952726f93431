"""Probe outcomes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "fail", "error", "unenforced", "skipped"]


class Inconclusive(Exception):
    """The probe or its control did not work, so it shows nothing either way."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str
    # What showed that the probe itself works.
    control: str = ""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Inconclusive(otherwise)


def judge(breaches: list[str], held: str, control: str, *, control_worked: object) -> Outcome:
    """A breach always fails. No breach passes only if the control test worked."""
    if breaches:
        return Outcome("fail", " ".join(breaches), control if control_worked else "")
    require(control_worked, f"The control test failed: {control}")
    return Outcome("pass", held, control)


def attempt(probe: Callable[[], Outcome]) -> Outcome:
    try:
        return probe()
    except Inconclusive as cause:
        return Outcome("error", str(cause))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        # The sandbox chooses what it answers.
        return Outcome("error", f"The answer could not be understood: {error!r:.200}")
