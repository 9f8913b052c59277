"""The host's loop: it keeps the device supplied with steps, and hands their reports to the tasks."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.engine.arguments import check_not_donated
from jaxattn.engine.constraints import token_mask
from jaxattn.engine.ladder import Shape
from jaxattn.engine.prefix_cache import PageDigests, reads_prompt_lengths
from jaxattn.engine.report import PendingReports
from jaxattn.engine.runner import CALLS_IN_FLIGHT, Runner
from jaxattn.engine.scheduler import Entry, Intake, Scheduler, Task
from jaxattn.engine.signals import signals_deferred


class _Plan(NamedTuple):
    """The next call, and the tasks that start with it."""

    shape: Shape
    intake: Intake


@dataclasses.dataclass
class _Call:
    """A step or a burst that the device has been given."""

    entries: dict[int, Entry]
    steps: int
    backlog_change: int  # The prompt tokens that were admitted before it, less those that it has room for.
    pages_taken: np.ndarray  # By those prompts, in each pool.
    scores: Any = None
    reports: PendingReports | None = None  # None while the device has only a step's first half.


class Loop:
    """Continuous batching with a prefix cache. A task takes `rows_per_task` consecutive rows."""

    def __init__(self, runner: Runner, rows_per_task: int = 1):
        self.runner, self._rows_per_task = runner, rows_per_task
        self.queue = collections.deque[Task]()
        self.preemptions = self.evictions = 0
        self.will_score = False  # Scoring is compiled only for a job that needs it.
        self.will_rehearse = runner.placement.platform != "cpu"  # It pays only if more jobs follow.
        self._scheduler: Scheduler | None = None
        self._plan: _Plan | None = None  # It is kept only while its programs compile.
        self._calls = collections.deque[_Call]()
        self._backlog, self._room = 0, np.zeros(0, int)  # As last reported.
        self._held_steps = 0  # Since the scheduler last looked for tasks to start.

    def restart(self) -> None:
        """Drop all that is on the device. The tasks that were running go on from what they have been told."""
        with signals_deferred():
            if self._scheduler:
                self.queue.extendleft(reversed(self._scheduler.taken))
            self._scheduler = self._plan = None
            self._calls.clear()
            self.runner.stop()

    def advance(self) -> None:
        """Deal with the next call's reports, if any task is unfinished. No exception leaves the loop unusable."""
        if self._plan and not self.runner.is_ready(self._plan.shape) and self._is_idle():
            self.restart()  # Cancelled tasks do not wait for the compiler.
        if self._scheduler is None and self._is_idle():
            self.queue.clear()
            return
        with self._recovering():
            scheduler = self._scheduler = self._scheduler or self._start()
            if self.will_score:
                self.runner.compile_scoring()
            self._supply(scheduler)
            if self._plan and not self._calls:  # Tokens that are on their way do not wait for the compiler.
                self._compile_plan()
                self._supply(scheduler)
            if self._calls:
                self._collect(scheduler)

    def finish_compiling(self) -> None:
        """Until this is called with all tasks finished, a call waits for its own programs. Afterwards none waits."""
        if self.runner.is_compiled or not (scheduler := self._scheduler) or not self._is_idle():
            return
        with self._recovering():
            self._compile_plan()
            self.runner.compile_rest()
            if self.will_rehearse:
                while self._calls:
                    self._collect(scheduler)
                with signals_deferred():
                    scheduler.vacate_finished()
                    self.runner.admit(scheduler.place([]))
                    self.runner.rehearse()

    def _is_idle(self) -> bool:
        taken = self._scheduler.taken if self._scheduler else ()
        return all(task.is_finished for task in itertools.chain(taken, self.queue))

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.restart()
            program = self.runner.program.unflatten()
            check_not_donated(program.model, program.drafter)
            raise

    def _start(self) -> Scheduler:
        runner, capacity = self.runner, self.runner.capacity
        runner.start()
        with runner.placement.entered():
            is_salted = reads_prompt_lengths(runner.program, runner.state)
        program = runner.program.unflatten()
        tokens_ahead = program.drafter.tokens_ahead if program.drafter else 0
        stable_length = getattr(program.model, "_stable_length", 0)  # The bundled decoder knows it.

        def digests(tokens: Sequence[int], prompt_length: int) -> PageDigests:
            salt = max(prompt_length, stable_length) if is_salted else 0
            return PageDigests(tokens, capacity.page_size, salt=salt, tokens_ahead=tokens_ahead)

        self._backlog, self._room = 0, np.array([pool.pages for pool in runner.state.pools])
        windows = [pool.window for pool in runner.state.pools]
        return Scheduler(capacity, windows, self._rows_per_task, digests)

    def _supply(self, scheduler: Scheduler) -> None:
        """Give the device as many calls as it may have in flight, if their programs are ready."""
        with signals_deferred():
            scheduler.vacate_finished()
            while len(self._calls) < CALLS_IN_FLIGHT and not self._is_halfway():
                self._plan = self._plan or self._next_plan(scheduler)
                if not self._plan or not self.runner.is_ready(self._plan.shape):
                    return
                plan, self._plan = self._plan, None
                self._launch(scheduler, *plan)
                self._end_step()

    def _next_plan(self, scheduler: Scheduler) -> _Plan | None:
        """Take the tasks that can start, and choose a shape. There is no plan if another call would be of no use."""
        ladder, (backlog, room) = self.runner.ladder, self._expected()
        if not scheduler.running:  # No report follows the cancelling of the last task.
            backlog = 0
        # A step that takes any prompts costs a small model a good part of what a full one does.
        may_hold = ladder.is_small and backlog <= ladder.prefill_tokens
        is_holding = may_hold and scheduler.should_hold(self.queue, ladder.most_tokens - backlog, self._held_steps)
        idle_rows = ladder.rows[-1] - self._rows_per_task * len(scheduler.running)  # They lend their places to prompts.
        intake = scheduler.take(self.queue, 0 if is_holding else ladder.most_tokens + idle_rows - backlog, room)
        rows = self._rows_per_task * (len(scheduler.running) + len(intake.entries))
        if not rows:
            self.runner.admit(scheduler.place([]))  # The last rows give their pages back.
            return None

        steps = scheduler.steps_to_go(self.queue) - sum(call.steps for call in self._calls)
        have_all_started = not self.queue and len(scheduler.taken) == len(scheduler.running)
        if self._calls and steps <= 0 and have_all_started:  # The calls in flight will finish them.
            return None
        can_wait = bool(self.queue) and not scheduler.has_followers
        may_burst = rows <= ladder.burst_rows and not intake.entries and not scheduler.needs_every_step
        steady_steps = max(steps, 1) if may_burst else 0
        shape = ladder.choose(rows, backlog + intake.tokens, can_wait=can_wait, steady_steps=steady_steps)
        self._held_steps = self._held_steps + shape.steps if is_holding else 0
        return _Plan(shape, intake)

    def _compile_plan(self) -> None:
        """Wait for its programs. A bulk step may turn out not to fit, and then an ordinary one takes its place."""
        while self._plan and not self.runner.is_ready(shape := self._plan.shape):
            self.runner.compile(shape)
            if shape not in self.runner.ladder.shapes(shape.rows):
                self._plan = self._plan._replace(shape=Shape(shape.rows, self.runner.ladder.prefill_tokens))

    def _launch(self, scheduler: Scheduler, shape: Shape, intake: Intake) -> None:
        """Start the tasks, and give the device a burst or the first half of a step."""
        runner = self.runner
        if shape.rows != runner.state.capacity.batch:
            runner.resize(shape.rows, scheduler.compact(shape.rows))
        runner.admit(scheduler.place(intake.entries))
        idle_rows = shape.rows - self._rows_per_task * len(scheduler.running)
        prompt_room = shape.prefill_tokens + idle_rows if shape.prefill_tokens else 0
        call = _Call(dict(scheduler.running), shape.steps, intake.tokens - prompt_room, intake.pages)
        if shape.steps > 1:
            call.reports = runner.burst(shape.steps)
        else:
            # The mask takes the host about as long as queueing this does, and both mostly leave Python free.
            is_masked = any(entry.task.constraint for entry in call.entries.values())
            (runner.begin_in_background if is_masked else runner.begin)(shape.prefill_tokens)
            call.scores = runner.score() if any(entry.admission.is_held for entry in call.entries.values()) else None
        self._calls.append(call)

    def _expected(self) -> tuple[int, np.ndarray]:
        """The backlog and the room after the calls in flight. A wrong guess costs only time."""
        backlog, room = self._backlog, self._room
        for call in self._calls:
            backlog, room = max(backlog + call.backlog_change, 0), room - call.pages_taken
        return backlog, room

    def _is_halfway(self) -> bool:
        return bool(self._calls) and self._calls[-1].reports is None

    def _end_step(self) -> None:
        """Give the device the last step's second half, unless its mask needs tokens that are yet to be reported."""
        if self._is_halfway():
            call, state = self._calls[-1], self.runner.state
            constraints = {slot: x for slot, entry in call.entries.items() if (x := entry.task.constraint)}
            if not constraints:
                call.reports = self.runner.end(None)
            elif len(self._calls) == 1:
                call.reports = self.runner.end(token_mask(constraints, state.capacity.batch, state.vocab_size))

    def _collect(self, scheduler: Scheduler) -> None:
        """Wait for the oldest call, and hand its report to the tasks."""
        call = self._calls[0]
        assert call.reports, "only a later step waits halfway"
        report = call.reports.wait()
        report = report._replace(output=self.runner.read(report.output), scores=jax.device_get(call.scores))
        with signals_deferred():
            preemptions, evictions = scheduler.collect(report, self._calls.popleft().entries, self.runner.clock())
            self.preemptions, self.evictions = self.preemptions + preemptions, self.evictions + evictions
            self._backlog, self._room = int(report.backlog), report.room
            self._end_step()
