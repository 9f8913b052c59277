"""The device's side of an engine: the weights, the state, and the compiled steps that advance it."""

import collections
import contextlib
import dataclasses
import gc
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxattn.device.memory import free_bytes
from jaxattn.engine.compiler import Compiler
from jaxattn.engine.ladder import Ladder, Shape
from jaxattn.engine.placement import Placement
from jaxattn.engine.program import Flat, Program, blank_report, create_state, jitted, resize_rows, with_caches
from jaxattn.engine.report import PendingReports
from jaxattn.step import Capacity, State
from jaxattn.step.admission import Admission, admit, lower_admit
from jaxattn.step.decode import mask_words

# Of a step or a burst. The later ones keep the device busy while the host deals with the first, but each delays the
# reuse of a row.
CALLS_IN_FLIGHT = 2


class _Key(NamedTuple):
    """Names a program. Its `size` is the prompt tokens of a step, the steps of a burst, or the rows to resize to."""

    function: Literal["begin", "score", "end", "burst", "admit", "resize"]
    rows: int
    size: int = 0


class _Buffers(NamedTuple):
    """A rung's lasting arrays. When any buffer moves between calls, the GPU waits while XLA patches its CUDA graph."""

    reports: collections.deque[PendingReports]  # A call takes the memory of the oldest, which the host has read.
    no_mask: jax.Array


class Runner:
    """Queues work on the device, and never waits for it. It has a state only between `start` and `stop`.

    Attributes:
        capacity: That of the ladder's last rung, at which the state starts.
        is_compiled: Whether all that it will ever run, but scoring, has been compiled.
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
        self._background = ThreadPoolExecutor(1)
        self._beginning: Future | None = None  # Until it is joined, only the state's shapes are of use.
        self._buffers: dict[tuple[int, int], _Buffers] = {}  # By rows and steps.
        self.is_compiled, self._compile_seconds = False, 0.0
        self._compiler = Compiler(self._all_programs())

    def clock(self) -> float:
        """Seconds, on a clock that stands still during compilation."""
        return time.perf_counter() - self._compile_seconds

    def start(self) -> None:
        """Make an empty state."""
        self.stop()
        with self._clock_stopped(), self.placement.entered():
            self.state = self.placement.commit(create_state(self.program, self.capacity))

    def stop(self) -> None:
        """Give the state's memory back, once the device has finished with it."""
        with contextlib.suppress(Exception):  # Its results are not wanted.
            self._join()
        state, self.state, self._begun, self._beginning, self._buffers = self.state, None, None, None, {}
        for array in jax.tree.leaves(state):
            array.delete()

    def set_program(self, program: Program) -> None:
        """Take other weights, and place them as the last were, so that the same compiled steps fit."""
        new = Flat.of(program)
        committed = [x.sharding if isinstance(x, jax.Array) and x.committed else None for x in self.program.leaves]
        self.program = Flat(jax.device_put(new.leaves, committed), new.structure)

    def resize(self, batch: int, sources: Sequence[int] = ()) -> None:
        """Move to another rung, with the rows `sources` first and the others empty."""
        for _, size in self.ladder.moves(self.state.capacity.batch, batch):
            padded = np.array([*sources, *[-1] * (size - len(sources))], np.int32)
            with self.placement.entered():
                self.state = with_caches(resize_rows(with_caches(self.state, None), padded), self.state)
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

    def begin_in_background(self, prefill_tokens: int) -> None:
        """`begin`, on another thread. That lacks the caller's JAX settings, so it takes the program as compiled."""
        compiled = self._compiler.awaited[_Key("begin", self.state.capacity.batch, prefill_tokens)]
        try:
            self._beginning = self._background.submit(compiled, self.program, self.state)
        except RuntimeError:  # The main thread has ended, and Python takes no more such work.
            self.begin(prefill_tokens)

    def _join(self) -> None:
        if self._beginning:
            (self.state, self._begun), self._beginning = self._beginning.result(), None

    def score(self) -> Any:
        """Between the halves of a step, the scores of its held rows."""
        self._join()
        with self.placement.entered():
            return jax.copy_to_host_async(self._jitted.score(self.program, self.state.replace(caches=[]), *self._begun))

    def end(self, token_mask: np.ndarray | None) -> PendingReports:
        """Queue the second half. The mask is needed if any row is constrained."""
        self._join()
        (begun, hidden), self._begun = self._begun, None
        buffers, hidden = self._lasting(steps=1), hidden if self._has_drafter else None
        mask = buffers.no_mask if token_mask is None else self._upload(token_mask)
        with self.placement.entered():
            state = self.state.replace(caches=[])
            state, reports = self._jitted.end(self.program, state, begun, hidden, mask, buffers.reports[0])
        self.state = state.replace(caches=self.state.caches)
        return self._send(reports, steps=1)

    def burst(self, steps: int) -> PendingReports:
        """Queue whole decoding steps, in which no row is constrained or scored."""
        spent, mask = self._lasting(steps)
        with self.placement.entered():
            self.state, reports = self._jitted.burst(self.program, self.state, mask, spent[0], steps=steps)
        return self._send(reports, steps)

    def is_ready(self, shape: Shape) -> bool:
        """Whether a call of this shape can be queued without waiting for the compiler."""
        return self.is_compiled or all(key in self._compiler.awaited for key in self._programs_to_reach(shape))

    def compile(self, shape: Shape) -> None:
        """Wait for the programs that a call of this shape needs. The ladder loses a bulk step that does not fit."""
        self._wait(self._programs_to_reach(shape))

    def compile_scoring(self) -> None:
        """For every shape, unless that is done."""
        keys = [key._replace(function="score") for key in self._all_programs() if key.function == "begin"]
        if any(key not in self._compiler.awaited for key in keys):
            self._wait(keys)

    def compile_rest(self) -> None:
        """Wait for every program but those that score."""
        self._wait(self._all_programs())
        self.is_compiled = True

    def rehearse(self) -> None:
        """Run every program, with all rows empty. On a GPU, each one's first call takes as long as several steps."""
        start, rungs = self.state.capacity.batch, self.ladder.rows
        with self._clock_stopped():
            self.resize(rungs[-1])
            for rows in reversed(rungs):
                self.resize(rows)
                self.admit({0: None})
                for shape in self.ladder.shapes(rows):
                    if shape.steps > 1:
                        self.burst(shape.steps).wait()
                    else:
                        self.begin(shape.prefill_tokens)
                        self.end(None).wait()
            self.resize(start)
            gc.collect()  # Compiling leaves so many objects that this is due, and it would stall a later job.

    def _send(self, reports: PendingReports, steps: int) -> PendingReports:
        """Starts their copy to the host. They replace the buffer that they were written in."""
        self._lasting(steps).reports.append(reports)
        return jax.copy_to_host_async(reports)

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

    @contextlib.contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._compile_seconds += time.perf_counter() - began

    def _programs(self, shape: Shape) -> list[_Key]:
        """The programs of a call."""
        if shape.steps > 1:
            return [_Key("burst", shape.rows, shape.steps)]
        # Without a drafter, all the steps of a rung have the same second half.
        ending = shape if self._has_drafter else self.ladder.shapes(shape.rows)[0]
        return [_Key("begin", shape.rows, shape.prefill_tokens), _Key("end", ending.rows, ending.prefill_tokens)]

    def _programs_to_reach(self, shape: Shape) -> list[_Key]:
        moves = self.ladder.moves(self.state.capacity.batch, shape.rows)
        return [*self._programs(shape), _Key("admit", shape.rows), *(_Key("resize", *move) for move in moves)]

    def _all_programs(self) -> list[_Key]:
        """Those of the steps come first, since they take longest."""
        rungs, moves = self.ladder.rows, self.ladder.moves
        steps = [key for rows in reversed(rungs) for shape in self.ladder.shapes(rows) for key in self._programs(shape)]
        resizes = [_Key("resize", *move) for move in moves(rungs[0], rungs[-1]) + moves(rungs[-1], rungs[0])]
        return [*steps, *(_Key("admit", rows) for rows in rungs), *resizes]

    def _wait(self, keys: list[_Key]) -> None:
        bulk = _Key("begin", self.capacity.batch, self.ladder.bulk_tokens)
        is_unchecked = bulk.size and bulk in keys and bulk not in self._compiler.awaited
        with self._clock_stopped(), self.placement.entered():
            self._compiler.wait(keys, self._lower)
        if is_unchecked:  # A model of the user's own may need any amount of memory for so many tokens.
            memory: Any = self._compiler.awaited[bulk].memory_analysis()
            if memory.temp_size_in_bytes > self.placement.least(free_bytes) / 2:
                self.ladder = dataclasses.replace(self.ladder, bulk_tokens=0)

    def _lower(self, key: _Key) -> jax.stages.Lowered:
        """The program for the arguments that it will get, on whichever rung the state is now."""
        program, state, whole = self.program, self._abstract_state(key.rows), self.state.rows.length.sharding
        if key.function == "admit":
            return lower_admit(state.rows, state.pools, state.capacity)
        if key.function == "resize":
            return resize_rows.lower(with_caches(state, None), np.zeros(key.size, np.int32))
        if key.function == "begin":
            return self._jitted.begin.lower(program, state, prefill_tokens=key.size)
        steps = key.size if key.function == "burst" else 1
        spent = _placed(blank_report.eval_shape(program, state.rows, state.pools, steps), whole)
        mask = jax.ShapeDtypeStruct((key.rows, mask_words(state.vocab_size)), np.int32, sharding=whole)
        if key.function == "burst":
            return self._jitted.burst.lower(program, state, mask, spent, steps=steps)
        begun, hidden = _placed(self._jitted.begin.eval_shape(program, state, prefill_tokens=key.size)[1], whole)
        if key.function == "score":
            return self._jitted.score.lower(program, state.replace(caches=[]), begun, hidden)
        hidden = hidden if self._has_drafter else None
        return self._jitted.end.lower(program, state.replace(caches=[]), begun, hidden, mask, spent)

    def _abstract_state(self, rows: int) -> State:
        """The state's shapes on a rung, with its placement."""
        resized = resize_rows.eval_shape(with_caches(self.state, None), np.zeros(rows, np.int32))
        shapes, structure = jax.tree.flatten(with_caches(resized, self.state))
        return jax.tree.unflatten(structure, map(_placed, shapes, [x.sharding for x in jax.tree.leaves(self.state)]))


def _placed(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
