"""The device's side of an engine: the weights, the state, and the compiled steps that advance it."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxattn.device.memory import free_bytes
from jaxattn.engine.ladder import Ladder, Shape
from jaxattn.engine.placement import Placement
from jaxattn.engine.program import Flat, Program, blank_report, create_state, jitted, resize_rows
from jaxattn.engine.report import PendingReports
from jaxattn.step import Capacity
from jaxattn.step.admission import Admission, admit
from jaxattn.step.decode import mask_words

# Of a step or a burst. The later ones keep the device busy while the host deals with the first, but each delays the
# reuse of a row.
CALLS_IN_FLIGHT = 2


class _Buffers(NamedTuple):
    """A rung's lasting arrays. When any buffer moves between calls, the GPU waits while XLA patches its CUDA graph."""

    reports: collections.deque[PendingReports]  # A call takes the memory of the oldest, which the host has read.
    no_mask: jax.Array


class Runner:
    """Queues work on the device, and never waits for it. It has a state only between `start` and `stop`.

    Attributes:
        capacity: That of the ladder's last rung, at which the state starts.
    """

    def __init__(
        self, program: Program, capacity: Capacity, ladder: Ladder, placement: Placement, batch_invariant: bool = False
    ):
        self._jitted = jitted(batch_invariant)
        self.program = Flat.of(placement.commit(program))
        self.capacity, self.ladder, self.placement = capacity, ladder, placement
        self.state: Any = None
        self.read = program.read
        self._has_drafter = program.drafter is not None
        self._begun: Any = None  # Between the halves of a step, the first's other results.
        self._buffers: dict[tuple[int, int], _Buffers] = {}  # By rows and steps.
        self._scoring_arguments: list[tuple[Any, ...]] = []  # Abstract, for each program that has yet to be compiled.
        self._is_compiled, self._compile_seconds = False, 0.0

    def clock(self) -> float:
        """Seconds, on a clock that stands still during compilation."""
        return time.perf_counter() - self._compile_seconds

    def start(self) -> None:
        """Make an empty state. The first time, also compile everything that the runner will ever run, but scoring."""
        self.stop()
        if self._is_compiled:
            return self._create_state()
        with self._compiling() as threads:
            self._create_state()
            self._compile(threads)
        self._is_compiled = True

    def stop(self) -> None:
        """Give the state's memory back, once the device has finished with it."""
        state, self.state, self._begun, self._buffers = self.state, None, None, {}
        for array in jax.tree.leaves(state):
            array.delete()

    def set_program(self, program: Program) -> None:
        """Take other weights, and place them as the last were, so that the same compiled steps fit."""
        new = Flat.of(program)
        committed = [x.sharding if isinstance(x, jax.Array) and x.committed else None for x in self.program.leaves]
        self.program = Flat(jax.device_put(new.leaves, committed), new.structure)

    def resize(self, batch: int, sources: Sequence[int] = ()) -> None:
        """Move to another rung, one at a time, with the rows `sources` first and the others empty."""
        while (state := self.state).capacity.batch != batch:
            rung = self.ladder.rows.index(state.capacity.batch)
            size = self.ladder.rows[rung + 1 if batch > state.capacity.batch else rung - 1]
            padded = np.array([*sources, *[-1] * (size - len(sources))], np.int32)
            with self.placement.entered():
                rows, pools, kept = resize_rows(state.rows, state.pools, state.memory.state, padded)
            capacity = dataclasses.replace(state.capacity, batch=size)
            self.state = state.replace(
                rows=rows, pools=pools, memory=state.memory.replace(state=kept), capacity=capacity
            )
            sources = range(len(sources))

    def admit(self, admissions: Mapping[int, Admission | None]) -> None:
        if admissions:
            with self.placement.entered():
                rows, pools = admit(self.state.rows, self.state.pools, self.state.capacity, admissions)
            self.state = self.state.replace(rows=rows, pools=pools)

    def begin(self, prefill_tokens: int) -> None:
        """Queue the first half of a step. Until `end`, nothing else may change the state."""
        with self.placement.entered():
            self.state, self._begun = self._jitted.begin(self.program, self.state, prefill_tokens=prefill_tokens)

    def compile_scoring(self) -> None:
        """For every shape, unless that is done. Call it after `start`."""
        if self._scoring_arguments:
            with self._compiling() as threads, self.placement.entered():
                lowered = (self._jitted.score.lower(self.program, *arguments) for arguments in self._scoring_arguments)
                list(threads.map(lambda x: x.compile(), lowered))
            self._scoring_arguments = []

    def score(self) -> Any:
        """Between the halves of a step, the scores of its held rows."""
        with self.placement.entered():
            return jax.copy_to_host_async(self._jitted.score(self.program, self.state.replace(caches=[]), *self._begun))

    def end(self, token_mask: np.ndarray | None) -> PendingReports:
        """Queue the second half. The mask is needed if any row is constrained."""
        (begun, hidden), self._begun = self._begun, None
        with self.placement.entered():
            state, reports = self._jitted.end(*self._end_arguments(begun, hidden, token_mask))
        self.state = state.replace(caches=self.state.caches)
        return self._send(reports, steps=1)

    def burst(self, steps: int) -> PendingReports:
        """Queue whole decoding steps, in which no row is constrained or scored."""
        with self.placement.entered():
            self.state, reports = self._jitted.burst(*self._burst_arguments(steps), steps=steps)
        return self._send(reports, steps)

    def _send(self, reports: PendingReports, steps: int) -> PendingReports:
        """Starts their copy to the host. They replace the buffer that they were written in."""
        self._lasting(steps).reports.append(reports)
        return jax.copy_to_host_async(reports)

    def _end_arguments(self, begun: Any, hidden: Any, token_mask: np.ndarray | None = None) -> tuple[Any, ...]:
        buffers, hidden = self._lasting(steps=1), hidden if self._has_drafter else None
        mask = buffers.no_mask if token_mask is None else self._upload(token_mask)
        return self.program, self.state.replace(caches=[]), begun, hidden, mask, buffers.reports[0]

    def _burst_arguments(self, steps: int) -> tuple[Any, ...]:
        buffers = self._lasting(steps)
        return self.program, self.state, buffers.no_mask, buffers.reports[0]

    def _lasting(self, steps: int) -> _Buffers:
        if (rows := self.state.capacity.batch, steps) not in self._buffers:
            with self.placement.entered():
                blank = blank_report.eval_shape(self.program, self.state.rows, self.state.pools, steps)
            words = (self._upload(np.zeros(blank.words.size, np.int32)) for _ in range(CALLS_IN_FLIGHT + 1))
            no_mask = self._upload(np.full((rows, mask_words(self.state.vocab_size)), -1, np.int32))
            reports = collections.deque((dataclasses.replace(blank, words=x) for x in words), CALLS_IN_FLIGHT + 1)
            self._buffers[rows, steps] = _Buffers(reports, no_mask)
        return self._buffers[rows, steps]

    def _upload(self, array: np.ndarray) -> jax.Array:
        """To wherever the rows are, which is whole on each of the engine's devices."""
        return jax.make_array_from_callback(array.shape, self.state.rows.length.sharding, lambda index: array[index])

    def _create_state(self) -> None:
        with self.placement.entered():
            self.state = self.placement.commit(create_state(self.program, self.capacity))

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[ThreadPoolExecutor]:
        """Stops the clock, and lends threads on which programs compile side by side."""
        threads, began = ThreadPoolExecutor(), time.perf_counter()
        try:
            yield threads
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for them.
            self._compile_seconds += time.perf_counter() - began

    def _compile(self, threads: ThreadPoolExecutor) -> None:
        """The steps compile on the threads, while the small programs are run once. Later calls hit JAX's cache."""
        begins, others, self._scoring_arguments = {}, [], []

        def submit(function: Any, arguments: tuple[Any, ...], **static: int) -> None:
            others.append(threads.submit(function.lower(*arguments, **static).compile))

        for rows in reversed(self.ladder.rows):
            self.resize(rows)
            for number, shape in enumerate(self.ladder.shapes(rows)):
                with self.placement.entered():
                    if shape.steps > 1:
                        submit(self._jitted.burst, self._burst_arguments(shape.steps), steps=shape.steps)
                        continue
                    lowered = self._jitted.begin.lower(self.program, self.state, prefill_tokens=shape.prefill_tokens)
                    begins[shape] = threads.submit(lowered.compile)
                    begun, hidden = _abstract(lowered.out_info[1], self.state.rows.length.sharding)
                    if self._has_drafter or number == 0:
                        submit(self._jitted.end, self._end_arguments(begun, hidden))
                self._scoring_arguments.append((_abstract(self.state.replace(caches=[])), begun, hidden))
        for rows in self.ladder.rows:
            self.resize(rows)
            self.admit({0: None})
        for compiled in (*begins.values(), *others):
            compiled.result()
        if self.ladder.bulk_tokens:  # A model of the user's own may need any amount of memory for so many tokens.
            bulk: Any = begins[Shape(self.capacity.batch, self.ladder.bulk_tokens)].result()
            if bulk.memory_analysis().temp_size_in_bytes > self.placement.least(free_bytes) / 2:
                self.ladder = dataclasses.replace(self.ladder, bulk_tokens=0)


def _abstract(tree: Any, sharding: jax.sharding.Sharding | None = None) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding or x.sharding), tree)
