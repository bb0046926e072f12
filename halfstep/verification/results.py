"""What `verify` finds, and how it is printed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

_MAX_NAMED = 3


class Check(NamedTuple):
    """One guarantee's result. A failure has a likely cause and a fix."""

    status: Literal["pass", "FAIL", "skip"]
    finding: str
    cause: str = ""
    fix: str = ""

    def describe(self, name: str) -> str:
        head = f"{self.status}  {name:<14}"
        advice = [f"Likely cause: {self.cause}", f"Fix: {self.fix}"] if self.cause else []
        return head + f"\n{' ' * len(head)}".join([self.finding, *advice])


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if no check failed."""

    checks: dict[str, Check]  # accumulation, rollback, resume and freezing

    @property
    def passed(self) -> bool:
        return all(check.status != "FAIL" for check in self.checks.values())

    def __bool__(self) -> bool:
        return self.passed


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
