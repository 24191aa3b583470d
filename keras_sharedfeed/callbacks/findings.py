"""What a diagnosis consists of, and how it words a time and a gain."""

from typing import NamedTuple


class Diagnosis(NamedTuple):
    """What limited an epoch, how that shows, and what to change.

    Attributes:
        advice: Only a diagnosis that has some is printed.
        is_about_bytes: Whether smaller batches would help.
    """

    bottleneck: str
    evidence: str
    advice: str = ""
    is_about_bytes: bool = False

    def text(self) -> str:
        return f"{self.bottleneck}: {self.evidence} {self.advice}".strip()

    def line(self) -> str:
        return f"{self.bottleneck}. {self.advice}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{(seconds < 0.01) + (seconds < 0.001)}f} ms"


def estimated_gain(factor: float, given: str = "") -> str:
    return f"Estimated gain{given}: {factor:.1f}x."
