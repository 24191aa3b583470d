"""How long the backend's GPUs run no kernel during training time. No figure is made up.

A reading describes a window that has passed. It counts only if that window was training time, so
compiling, validation and checkpoints never show as an idle GPU.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from keras_sharedfeed.errors import warn
from keras_sharedfeed.measure.counters import GpuTimes
from keras_sharedfeed.system import cuda, nvml

_READ_SECONDS = 0.1
_LEAST_SHARE = 0.95  # So much of a reading's window must be training time.
_KEPT = 4096  # So many intervals are kept, and so many readings that wait to be judged.
_FAILURES_TOLD = 50  # So many failures in a row bring a notice.
_REMEDIES = {
    "tensorflow": 'Install "tensorflow[and-cuda]"',
    "jax": 'Install JAX with CUDA, such as "jax[cuda12]"',
    "torch": "Install a build of torch with CUDA",
}


class TrainingTime:
    """Knows which of the time until the latest `mark` was spent in timed steps."""

    def __init__(self) -> None:
        self.known_until = time.perf_counter()
        self._spans: deque[list[float]] = deque(maxlen=_KEPT)

    def mark(self, now: float, was_training: bool) -> None:
        if was_training and self._spans and self._spans[-1][1] == self.known_until:
            self._spans[-1][1] = now
        elif was_training:
            self._spans.append([self.known_until, now])
        self.known_until = now

    def covers(self, start: float, end: float) -> bool:
        inside = 0.0
        for first, last in reversed(self._spans):
            if last <= start:
                break
            inside += max(0.0, min(end, last) - max(start, first))
        return inside >= _LEAST_SHARE * (end - start)


class GpuWatch:
    """Reads the GPUs in a thread. It gives one notice if it cannot measure, and never raises."""

    def __init__(
        self, gpus: Sequence[int], backend: str, notify: Callable[[str], None] = warn
    ) -> None:
        """`gpus` are those that `backend` trains on, by CUDA's numbers."""
        self._notify: Callable[[str], None] | None = notify
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._time = TrainingTime()
        self._totals: GpuTimes = {}
        self._waiting: deque[tuple[int, nvml.Sample]] = deque(maxlen=_KEPT)
        # It counts the failures in a row of each GPU that is being read.
        self._failures: dict[nvml.Gpu, int] = {}
        # It says why a GPU has never answered, and holds "" for one that has.
        self._unread: dict[nvml.Gpu, str] = {}
        self._problem: str | None = None
        self._nvml: nvml.Nvml | None = None
        try:
            self._nvml = library = nvml.Nvml()
            self._failures = {library.gpu(cuda.bus_id(number)): 0 for number in gpus}
            if not gpus and library.count():
                self._problem = _unused(backend)
        except Exception as error:
            if gpus:  # A machine with no GPU has no driver either, and nothing is amiss.
                self._problem = f"GPU idle time is not logged: {nvml.reason(error)}."
        self._reader = threading.Thread(
            target=_keep_reading, args=(weakref.ref(self), self._stop), name="nvml", daemon=True
        )
        if self._failures:
            self._reader.start()

    def mark(self, was_training: bool) -> None:
        """Notes whether the time since the last call was training time."""
        with self._lock:
            self._time.mark(time.perf_counter(), was_training)

    def totals(self) -> GpuTimes:
        """Returns the times by NVML's index, which is also that of nvidia-smi."""
        self._tell(self._problem)
        with self._lock:
            self._judge()
            return dict(self._totals)

    def read(self) -> None:
        for gpu in list(self._failures):
            try:
                samples = gpu.read()
            except Exception as error:
                self._fail(gpu, error)
                continue
            self._failures[gpu], self._unread[gpu] = 0, ""
            with self._lock:
                self._waiting.extend((gpu.index, sample) for sample in samples)
                self._judge()

    def close(self) -> None:
        self._stop.set()
        if self._reader.is_alive():
            self._reader.join(nvml.LONGEST_WINDOW)
        if self._nvml:
            self._nvml.close()
        self._tell(self._problem or next(filter(None, self._unread.values()), None))

    def _judge(self) -> None:
        for _ in range(len(self._waiting)):
            index, sample = self._waiting.popleft()
            if sample.end > self._time.known_until:
                self._waiting.append((index, sample))
            elif self._time.covers(sample.start, sample.end):
                idle, watched = self._totals.get(index, (0.0, 0.0))
                idle += sample.seconds * (1 - sample.busy)
                self._totals[index] = idle, watched + sample.seconds

    def _fail(self, gpu: nvml.Gpu, error: Exception) -> None:
        problem = f"Idle time is not logged for GPU {gpu.index}: {nvml.reason(error)}."
        self._unread.setdefault(gpu, problem)
        self._failures[gpu] += 1
        if nvml.is_lasting(error) or self._failures[gpu] == _FAILURES_TOLD:
            self._problem = problem
        if nvml.is_lasting(error):
            del self._failures[gpu]

    def _tell(self, problem: str | None) -> None:
        if problem and self._notify:
            notify, self._notify = self._notify, None
            notify(f"{problem} Input wait is logged all the same.")


def _keep_reading(reference: "weakref.ref[GpuWatch]", stop: threading.Event) -> None:
    while not stop.wait(_READ_SECONDS) and (watch := reference()):
        watch.read()
        del watch


def _unused(backend: str) -> str:
    remedy = _REMEDIES.get(backend, "Choose a backend that has CUDA")
    return (
        f"This machine has a GPU, but the {backend} backend sees none or does not use it, so "
        f"training runs on the CPU. {remedy}, and check CUDA_VISIBLE_DEVICES."
    )
