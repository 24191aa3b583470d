"""A sampling profiler for the code that loads data, in whichever threads of this process it runs.

It is a thread that looks at the others' stacks. A timer signal would reach only the main thread,
would cut blocking calls short, and could not share with the user's own handlers.
"""

import contextlib
import random
import threading
import time
from collections.abc import Mapping
from types import CodeType

from keras_sharedfeed.measure.stacks import Mark, Profile, Root, Stack, StackReader
from keras_sharedfeed.system import threads
from keras_sharedfeed.system.threads import State

ROOTS = dict.fromkeys(
    ["keras_sharedfeed.producers.runner.", "torch.utils.data.", "grain."], Root.LOADING
)

_PERIODS = 0.01, 0.04  # Samples are so far apart at first, and in the end.
_SLOWS_AFTER = 100  # Each so many samples add the first period once more.
# Switch intervals are in microseconds. The sampler keeps the GIL for as long as a sample takes.
_A_SAMPLE = 333
# Quick switching halves the speed of threads that take turns at the GIL. If they do so in this
# share of the samples, it is on only for a moment before each, after a rest of so many seconds.
_CONTENDED, _CONTENDED_GAP = 0.2, 0.02


class _SwitchInterval:
    """The shortest switch interval that the sampler can afford.

    With Python's usual one it would mostly get the GIL where its holder lets go, and blame those
    lines for the time of the ones before. But it wakes once in each interval until it has the GIL,
    which costs much if a call holds on to that, or if the holder needs the sampler's core.
    """

    _LEAST, _MOST, _WAKES = 27, 2187, 10

    def __init__(self) -> None:
        self._lateness = 0.0  # The GIL has lately come so many microseconds after a sleep's end.
        self._promptest = float(self._MOST)  # It has never come sooner than this.

    def sleep(self, seconds: float) -> None:
        microseconds = min(self._MOST, max(self._LEAST, round(self._lateness / self._WAKES)))
        threads.switch_within(microseconds | 1)  # A program would not choose an odd number.
        ends = time.perf_counter() + seconds
        time.sleep(seconds)
        late = 1e6 * (time.perf_counter() - ends)
        self._lateness += (late - self._lateness) / 4
        self._promptest = min(self._promptest, late)
        # A thread that holds the GIL is seen one interval late, and may have moved on. Unless one
        # that does not hold it is seen as late, its lines gain that time.
        if (rest := microseconds + self._promptest - late) > 2 * self._LEAST:
            time.sleep(rest / 1e6)
        threads.switch_within(_A_SAMPLE)


class StackSampler:
    """Adds what the threads below `roots` are doing to the profile at which it is aimed."""

    def __init__(self, roots: Mapping[str, Root] = ROOTS) -> None:
        self.callbacks = Profile()  # The consumer has spent this time in callbacks.
        self.watches_graphs = False  # If so, Python that TensorFlow calls may be loading code.
        self.crowding = 0.0  # Several loading threads wanted the GIL in this share of samples.
        self._reader, self._interval = StackReader(roots), _SwitchInterval()
        self._profile: Profile | None = None
        self._consumer, self._aimed_at, self._patience = 0, time.perf_counter(), 0.0
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._has_failed = False  # If so, it samples no more.
        self._samples = 0
        self._contention = 0.0  # Several threads wanted the GIL in this share of recent samples.
        # TensorFlow has called these while the consumer waited, so they are not the model's.
        self._loaders: set[CodeType | None] = set()

    def aim(self, profile: Profile | None) -> None:
        """Starts sampling for the calling thread, or with None pauses.

        It ends by itself when the calls stop coming, since nothing tells it if `fit` has failed.
        """
        self._profile = profile
        if profile is not None:
            now, self._consumer = time.perf_counter(), threading.get_ident()
            self._patience, self._aimed_at = min(60, 1 + 3 * (now - self._aimed_at)), now
            if not (self._has_failed or (self._thread and self._thread.is_alive())):
                self._is_closed = False
                self._thread = threading.Thread(None, self._run, "sharedfeed sampler", daemon=True)
                with contextlib.suppress(RuntimeError):  # The system has no room for a thread.
                    self._thread.start()

    def close(self) -> None:
        self._profile, self._is_closed = None, True
        if self._thread and self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        draws, (least, most) = random.Random(), _PERIODS
        now = due = counted = needed_at = time.perf_counter()
        try:
            threads.wake_on_time()
            while not self._is_closed and now < max(needed_at, self._aimed_at) + self._patience:
                if self._contention > _CONTENDED:
                    threads.switch_as_usual()
                    time.sleep(max(due - now, _CONTENDED_GAP))
                    due = time.perf_counter() + draws.uniform(0, _CONTENDED_GAP / 5)
                self._interval.sleep(max(0.0, due - time.perf_counter()))
                now = time.perf_counter()
                period = min(most, least * (1 + self._samples / _SLOWS_AFTER))
                # A call that holds the GIL gets all samples that have fallen due meanwhile. The
                # gaps are uneven, or samples could keep time with the batches.
                while due <= now:
                    due += period * draws.uniform(0.5, 1.5)
                seconds, counted = due - counted, due
                if (profile := self._profile) is not None and self._sample(profile, seconds):
                    needed_at = now
        except Exception:
            self._has_failed = True
        finally:
            threads.switch_as_usual()

    def _sample(self, profile: Profile, seconds: float) -> bool:
        """Returns whether the consumer is waiting for data or for a callback."""
        frames = threads.frames()
        del frames[threading.get_ident()]  # It would refer to itself, and keep all the others.
        stacks = {ident: self._reader.read(frame) for ident, frame in frames.items()}
        own = stacks.get(self._consumer, Stack(None, [])).root
        loading = {i: stack for i, stack in stacks.items() if self._is_loading(stack, own)}
        if len(loading) > 1 and own is Root.LOADING and not loading[self._consumer].entry:
            del loading[self._consumer]  # It only waits for the others.
        busy = {i: stack for i, stack in loading.items() if not stack.is_handing_over}
        if loading and not busy:
            # The work has gone to threads of the user's, or else to other processes.
            free = {i: s for i, s in stacks.items() if i != self._consumer and not s.root}
            helpers = {i: s for i, s in free.items() if s.entry and not s.is_handing_over}
            busy = helpers or {i: stack for i, stack in loading.items() if stack.entry}
            profile[Mark.ELSEWHERE] += seconds * (not helpers)
        if own is Root.CALLBACKS:
            busy[self._consumer] = stacks[self._consumer]
        states = threads.states({*busy, self._consumer}) if busy else {}
        rivals = [ident for ident, state in states.items() if state is State.WANTS_GIL]
        self._contention += ((len(rivals) > 1) - self._contention) / 16
        self.crowding += ((len(busy.keys() & rivals) > 1) - self.crowding) / 16
        for ident, stack in busy.items():
            state = states[ident]
            place = stack.place(None if state is State.UNKNOWN else state is State.BLOCKED)
            # The threads that want the GIL get one core between them.
            part = seconds / (len(busy.keys() & rivals) if ident in rivals else 1)
            (self.callbacks if stack.root is Root.CALLBACKS else profile)[place] += part
        profile[Mark.WATCHED] += seconds
        self.callbacks[Mark.WATCHED] += seconds
        self._samples += 1
        return own is not None

    def _is_loading(self, stack: Stack, consumer: Root | None) -> bool:
        if stack.root is Root.GRAPH and consumer is Root.LOADING:
            self._loaders.add(stack.entry)
        is_known = stack.entry in self._loaders if self._loaders else self.watches_graphs
        return stack.root is Root.LOADING or (stack.root is Root.GRAPH and is_known)
