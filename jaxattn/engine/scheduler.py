"""Which tasks start when, and where in the batch. The device decides who gets pages (step/schedule.py).

Here a *slot* is a task's place in the batch: one row, or for a beam search a row for each beam.
"""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Hashable, MutableSequence, Sequence
from typing import Protocol

import numpy as np

from jaxattn.cache.format import Window
from jaxattn.engine.constraints import Constraint
from jaxattn.engine.prefix_cache import Digest, PageDigests, PrefixCache
from jaxattn.engine.report import Report
from jaxattn.step import Capacity, Request, Status
from jaxattn.step.admission import Admission

# Free slots are kept for a larger intake until they are this share of all, and for no more than this many steps.
MOST_HELD_SHARE, MOST_HELD_STEPS = 1 / 8, 32


class Task(Hashable, Protocol):
    """What takes a slot of the batch until it is finished: one sample, one text to score, or one beam search."""

    @property
    def request(self) -> Request: ...

    @property
    def is_finished(self) -> bool: ...

    @property
    def constraint(self) -> Constraint | None:
        """What says which tokens its row may take next, if anything does."""

    def admit(self) -> tuple[Admission, MutableSequence[int]]:
        """How the slot's first row starts, and the tokens that all its rows begin with. Those may grow."""

    def collect(self, report: Report, slot: int, now: float) -> None:
        """Follow one call."""


@dataclasses.dataclass(eq=False)
class Entry:
    """A task that has left the queue."""

    task: Task
    admission: Admission
    digests: PageDigests
    cached: int = 0  # Its tokens, as last reported.
    status: int = Status.RUNNING  # Of its first row, likewise.
    leader: "Entry | None" = None  # A running task that is computing this one's first `shared_tokens`.
    shared_tokens: int = 0

    def must_wait(self) -> bool:
        return self.leader is not None and not self.leader.task.is_finished and self.leader.cached < self.shared_tokens


@dataclasses.dataclass
class Intake:
    """The tasks that start in one step, the tokens that they will have to prefill, and their pages in each pool."""

    entries: list[Entry]
    tokens: int
    pages: np.ndarray


class Scheduler:
    """First come, first served. A task whose prefix another is computing waits for that, and keeps its place.

    Args:
        rows_per_slot: The consecutive rows that each task takes.
        digests: Names the pages of a task's tokens, given the length of its prompt.
    """

    def __init__(
        self,
        capacity: Capacity,
        windows: Sequence[Window | None],
        rows_per_slot: int,
        digests: Callable[[Sequence[int], int], PageDigests],
    ):
        self._capacity, self._windows, self._digests = capacity, windows, digests
        self._slots, self._rows_per_slot = capacity.batch // rows_per_slot, rows_per_slot
        self.taken: dict[Task, None] = {}  # All that have left the queue, in order, so that no exception loses one.
        self.running: dict[int, Entry] = {}  # By slot, in the order of their start.
        self._waiting: list[Entry] = []
        self._free_slots = list(range(self._slots))  # A heap.
        self._vacated: set[int] = set()  # Slots whose rows may still be running.
        self._computing: dict[Digest, Entry] = {}  # The first running task that started with each page.
        self.prefixes = PrefixCache([capacity.pool_pages(window) for window in windows])

    @property
    def has_followers(self) -> bool:
        return any(entry.leader for entry in self._waiting)

    @property
    def needs_every_step(self) -> bool:
        """Whether the host has something to do after each step."""
        entries = self.running.values()
        return self.has_followers or any(entry.task.constraint or entry.admission.is_held for entry in entries)

    def steps_to_go(self, queue: collections.deque[Task]) -> int:
        """About how many steps after the last report free a slot that is wanted, or else finish all that is running."""
        left = [entry.admission.request.max_length - 1 - entry.cached for entry in self.running.values()]
        return (min if queue or self._waiting else max)(left, default=0)

    def should_hold(self, queue: collections.deque[Task], tokens: int, held_steps: int) -> bool:
        """Whether to leave the free slots empty until their next prompts come to this many tokens.

        Only while the queue is longer than they can take, since then a step that is saved shortens everyone's wait.
        """
        free = self._slots - len(self.running)
        if (
            self._waiting
            or len(queue) <= free
            or free >= self._slots * MOST_HELD_SHARE
            or held_steps >= MOST_HELD_STEPS
        ):
            return False
        return sum(len(task.request.prompt) for task in itertools.islice(queue, free)) < tokens

    def vacate_finished(self) -> None:
        for slot in [slot for slot, entry in self.running.items() if entry.task.is_finished]:
            entry = self.running.pop(slot)
            del self.taken[entry.task]
            heapq.heappush(self._free_slots, slot)
            if entry.status == Status.RUNNING or self._rows_per_slot > 1:  # A row that stopped itself needs no call.
                self._vacated.add(slot)
            for digest in entry.digests.all():
                if self._computing.get(digest) is entry:
                    del self._computing[digest]

    def take(self, queue: collections.deque[Task], most_tokens: int, room: np.ndarray) -> Intake:
        """The tasks to start now: until they have `most_tokens` to prefill, and while each pool has `room` pages."""
        intake = Intake([], 0, np.zeros_like(room))
        candidates, self._waiting = collections.deque(self._waiting), []
        while intake.tokens < most_tokens and (entry := self._next(candidates, queue, len(intake.entries))):
            if entry.must_wait() or (found := self._find_prefix(entry)) is None:
                self._waiting.append(entry)
                continue
            tokens = len(entry.admission.request.prompt) + len(entry.admission.output) - found
            pages = [min(self._capacity.pages_for(tokens), self._capacity.row_pages(x)) for x in self._windows]
            if (self.running or intake.entries) and (intake.pages + pages > room).any():
                self._waiting.append(entry)
                break
            for digest in entry.digests.all():
                self._computing.setdefault(digest, entry)
            intake.entries.append(entry)
            intake.tokens, intake.pages = intake.tokens + tokens - 1, intake.pages + pages
        self._waiting += candidates
        return intake

    def compact(self, slots: int) -> list[int]:
        """Move the running tasks to the first of this many slots, and say where they were."""
        sources, self.running = list(self.running), dict(enumerate(self.running.values()))
        self._free_slots, self._vacated = list(range(len(sources), slots)), set()
        return sources

    def place(self, entries: Sequence[Entry]) -> dict[int, Admission | None]:
        """Give slots to tasks that start. Returns what changes in each row, in the order of admission."""
        size = self._rows_per_slot
        rows: dict[int, Admission | None] = {
            size * slot + i: None for slot in sorted(self._vacated) for i in range(size)
        }
        self._vacated = set()
        for entry in entries:
            slot = heapq.heappop(self._free_slots)
            self.running[slot] = entry
            rows.pop(size * slot, None)
            rows[size * slot] = dataclasses.replace(entry.admission, hints=self.prefixes.hints(self._reusable(entry)))
        return rows

    def collect(self, report: Report, entries: dict[int, Entry], now: float) -> tuple[int, int]:
        """Follow a call that ran with these tasks in these slots, and count its preemptions and evictions."""
        size, preemptions = self._rows_per_slot, 0
        for slot, entry in entries.items():
            if not entry.task.is_finished:
                cached = report.cached[size * slot]
                preemptions += cached < entry.cached
                entry.cached, entry.status = cached, report.status[size * slot]
                entry.task.collect(report, slot, now)

        def digest_at(index: int) -> Digest | None:
            row, column = divmod(index, self._capacity.pages_for(self._capacity.max_length))
            digests = entry.digests.all() if (entry := entries.get(row // self._rows_per_slot)) else []
            return digests[column] if column < len(digests) else None

        return preemptions, self.prefixes.update(report, digest_at)

    def _next(
        self, candidates: collections.deque[Entry], queue: collections.deque[Task], starting: int
    ) -> Entry | None:
        """The next task that is unfinished: one that has waited, or else one from the queue if a slot is left."""
        while candidates:
            if not (entry := candidates.popleft()).task.is_finished:
                return entry
            del self.taken[entry.task]
        while queue and len(self.running) + starting + len(self._waiting) < self._slots:
            if not (task := queue.popleft()).is_finished:
                self.taken[task] = None
                admission, tokens = task.admit()
                return Entry(task, admission, self._digests(tokens, len(admission.request.prompt)))
        return None

    def _reusable(self, entry: Entry) -> list[Digest]:
        return entry.digests.all()[: entry.admission.most_reused // self._capacity.page_size]

    def _find_prefix(self, entry: Entry) -> int | None:
        """How many of a task's tokens are cached; or None if more soon will be, and then it has a leader."""
        digests, entry.leader = self._reusable(entry), None
        for pages in range(len(digests), 0, -1):
            digest, tokens = digests[pages - 1], pages * self._capacity.page_size
            if digest in self.prefixes:
                return tokens
            if (leader := self._computing.get(digest)) and leader.cached < tokens:
                entry.leader, entry.shared_tokens = leader, tokens
                return None
        return 0
