"""The few shapes that an engine's step is compiled for.

A step costs what its shape costs, however few of its rows and tokens are in use. So an engine moves between several,
and each one adds to its start-up. A *rung* is one of the numbers of rows that it has shapes for. A *bulk* step has room
for many more prompt tokens than the others.
"""

import dataclasses
import itertools
import math
from typing import NamedTuple, Self

# Up to about this many rows a step mostly reads the weights, so that rungs can be far apart. From there on they double.
WEIGHT_BOUND_ROWS = 128
RUNGS = 16, WEIGHT_BOUND_ROWS, 256, 512, 1024, 2048
PREFILL_TOKENS = 512
BULK_TOKENS = 8192  # Enough to hide a small model's launches, and the sampling of a whole batch.
BURST_STEPS = 4  # A *burst* is several decoding steps in one call, which costs the host little more than one step.
LONG_BURST_STEPS = 8  # On a small model's first rung, where four steps are over before the host has queued more.

# A step has fixed costs for each array of weights, so a model is small or large by the mean bytes of those.
# An H100 reads this much in 10 µs, about what the host takes for an array with its share of the state. A model below it
# has bursts on every rung. One of up to four times as much still has them while a step only reads the weights.
SMALL_ARRAY_BYTES = 32 * 2**20
# On an H200, what prompts add to a step beyond their products is as much as 512 tokens cost on arrays of this size.
PREFILL_ARRAY_BYTES = 12 * 2**20


class Shape(NamedTuple):
    """A call's rows, its room for prompt tokens beside them, and its steps. With no such room, it only decodes."""

    rows: int
    prefill_tokens: int
    steps: int = 1


@dataclasses.dataclass(frozen=True)
class Ladder:
    """Each number of `rows` has a shape that decodes and one that also prefills. The last may have one for bulk too.

    Attributes:
        burst_rows: The rungs of up to this many rows decode in bursts.
        is_small: Whether the model's single steps wait for the host on every rung, so that all have bursts.
        bulk_share: A bulk step that is this full takes less time than its tokens would in smaller steps.
    """

    rows: tuple[int, ...]
    prefill_tokens: int
    bulk_tokens: int = 0
    burst_rows: int = 0
    is_small: bool = False
    bulk_share: float = 0.75

    @classmethod
    def create(cls, batch: int, max_length: int, *, allow_bulk: bool, array_bytes: float = math.inf) -> Self:
        """`array_bytes` is the mean size of the model's arrays on a device."""
        # A rung must at least halve the rows, and the first must quarter them, to be worth its compilation.
        rows = [rung for rung in RUNGS if rung * (4 if rung == RUNGS[0] else 2) <= batch]
        has_bulk = allow_bulk and batch * max_length >= 4 * BULK_TOKENS
        is_small = array_bytes < SMALL_ARRAY_BYTES
        larger_burst_rows = WEIGHT_BOUND_ROWS if array_bytes < 4 * SMALL_ARRAY_BYTES else 0
        return cls(
            rows=(*rows, batch),
            prefill_tokens=min(PREFILL_TOKENS, batch * max_length // 2),
            bulk_tokens=BULK_TOKENS if has_bulk else 0,
            burst_rows=batch if is_small else larger_burst_rows,
            is_small=is_small,
            bulk_share=min(max(1 - PREFILL_ARRAY_BYTES / (PREFILL_ARRAY_BYTES + array_bytes), 0.25), 0.75),
        )

    @property
    def most_tokens(self) -> int:
        """The most prompt tokens of any step."""
        return self.bulk_tokens or self.prefill_tokens

    def shapes(self, rows: int) -> list[Shape]:
        """Those of one rung, the largest first.

        A small model's single decoding steps are rare, and wait for the host anyway. So only its first rung has them,
        and the others use the step that prefills.
        """
        is_first = rows == self.rows[0]
        bulk = [Shape(rows, self.bulk_tokens)] if self.bulk_tokens and rows == self.rows[-1] else []
        single = [Shape(rows, 0)] if is_first or not self.is_small else []
        steps = LONG_BURST_STEPS if self.is_small and is_first and rows <= RUNGS[0] else BURST_STEPS
        burst = [Shape(rows, 0, steps)] if rows <= self.burst_rows else []
        return [*bulk, Shape(rows, self.prefill_tokens), *single, *burst]

    def moves(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The way from one rung to another. Each move is a program, so there are only those between neighbours."""
        passed = [rung for rung in self.rows if min(start, stop) <= rung <= max(start, stop)]
        return list(itertools.pairwise(passed if start < stop else passed[::-1]))

    def choose(self, rows: int, backlog: int, *, can_wait: bool, steady_steps: int = 0) -> Shape:
        """The shape for this many rows with this many prompt tokens to feed. Any would advance every row.

        `steady_steps` are those that are sure to be of use, or 0 if the host is needed after each.
        """
        if self.bulk_tokens and backlog >= self.bulk_tokens * self.bulk_share:
            return Shape(self.rows[-1], self.bulk_tokens)
        rung = next(rung for rung in self.rows if rung >= rows)
        shapes, single = self.shapes(rung), Shape(rung, 0)
        # A decoding step feeds a token of each prompt. If only throughput counts, that beats a step of padding.
        if backlog <= (min(rung, self.prefill_tokens) // 2 if can_wait else 0):
            if rung <= self.burst_rows and steady_steps >= (BURST_STEPS if single in shapes else 1):
                return shapes[-1]
            if single in shapes:
                return single
        return Shape(rung, self.prefill_tokens)
