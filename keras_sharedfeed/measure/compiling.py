"""Tells the steps that trace or compile from the others. No backend says which they are."""

from collections.abc import Hashable

_SHAPES_REMEMBERED = 1 << 12
_FACTOR = 3  # A step with new shapes has compiled if it takes this many times the usual.
_LEAST_SECONDS = 0.01  # No compiler is quicker.


class CompileDetector:
    """Judges the steps of one step function, for as long as that keeps what it has compiled."""

    def __init__(self, *, for_each_shape: bool = False) -> None:
        """`for_each_shape`: it is known to compile for each, as XLA does."""
        self._for_each_shape = for_each_shape
        self._shapes: set[Hashable] = set()
        self._is_new = False
        self._nbytes = self._usual_nbytes = 0.0
        self._usual: float | None = None  # A step that does not compile takes so many seconds.
        self._quickest: float | None = None  # While that is unknown, the quickest step stands in.

    def note(self, shapes: Hashable, nbytes: int) -> None:
        """A batch of the coming execution."""
        self._nbytes = max(1, nbytes)
        if shapes not in self._shapes and len(self._shapes) < _SHAPES_REMEMBERED:
            self._shapes.add(shapes)
            self._is_new = True

    def judge(self, seconds: float, steps: int) -> float:
        """How much of an execution's time went into compiling."""
        is_new, self._is_new, each = self._is_new, False, seconds / steps
        if is_new and seconds > _LEAST_SECONDS and each > _FACTOR * self._expected():
            if len(self._shapes) > 1 and not self._for_each_shape:
                self._quickest = each  # Every shape may be new, and none of them compile.
                self._usual_nbytes = self._usual_nbytes or self._nbytes
            return seconds - steps * (self._usual or 0.0)
        if self._usual is None:
            self._usual, self._usual_nbytes = each, self._nbytes
        self._usual += (each - self._usual) / 8
        self._usual_nbytes += (self._nbytes - self._usual_nbytes) / 8
        return 0.0

    def _expected(self) -> float:
        usual = self._usual or self._quickest or 0.0
        if self._for_each_shape or not usual:
            return usual
        # A longer sequence takes longer anyway, and attention's cost grows with the square.
        return usual * max(1.0, self._nbytes / self._usual_nbytes) ** 2
