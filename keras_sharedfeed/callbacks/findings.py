"""What a diagnosis consists of, and how it words a time."""

from typing import NamedTuple


class Diagnosis(NamedTuple):
    bottleneck: str
    evidence: str
    advice: str = ""

    def text(self) -> str:
        return f"{self.bottleneck}: {self.evidence} {self.advice}".strip()

    def line(self) -> str:
        return f"{self.bottleneck}. {self.advice}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
