"""What the host learns of each call, which is a step or a burst of them."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxattn.step.rows import Rows
from jaxattn.step.schedule import Pools, backlog, spare_pages

_BY_ROW = "status", "cached", "reused", "thinking_cursor"  # The fields of `Rows` that a report has.


class Report(NamedTuple):
    """What a call's steps gave, and parts of the state after the last.

    Attributes:
        output: The program's outputs, stacked by step. A task gets what the program's `read` makes of them.
        status, cached, reused, thinking_cursor: As in `Rows`. On the host they are lists, which are quicker to index.
        backlog: The prompt tokens that rows with pages have yet to feed.
        room: For each pool, the pages that new rows could have.
        versions, filled_by: For each pool, as in `PagePool`.
        scores: `Scores`, if the step had rows to score.
    """

    output: Any
    status: Any
    cached: Any
    reused: Any
    thinking_cursor: Any
    backlog: Any
    room: Any
    versions: list[Any]
    filled_by: list[Any]
    scores: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PendingReports:
    """All that a call reports, on its way to the host as one array, since each transfer has its cost."""

    words: Int[Array, " words"]
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})  # shape, type
    structure: Any = dataclasses.field(metadata={"static": True})

    def written_over(self, spent: "PendingReports") -> "PendingReports":
        """The same, in the memory of one that is donated. An argument that is not used could not lend it."""
        return dataclasses.replace(self, words=lax.dynamic_update_slice(spent.words, self.words, [0]))

    def wait(self) -> Report:
        words, start, arrays = np.array(self.words), 0, []
        for shape, dtype in self.leaves:
            end = start + math.prod(shape)
            arrays.append(words[start:end].view(dtype).reshape(shape))
            start = end
        report = self.structure.unflatten(arrays)
        return report._replace(**{name: getattr(report, name).tolist() for name in _BY_ROW})


@jax.enable_x64(False)
def make_report(outputs: Any, rows: Rows, pools: Pools) -> PendingReports:
    report = Report(
        outputs,
        **{name: getattr(rows, name) for name in _BY_ROW},
        backlog=backlog(rows),
        room=spare_pages(rows, pools),
        versions=[pool.versions for pool in pools],
        filled_by=[pool.filled_by for pool in pools],
    )
    arrays, structure = jax.tree.flatten(report)
    words = jnp.concatenate([lax.bitcast_convert_type(x, jnp.int32).ravel() for x in arrays])
    return PendingReports(words, tuple((x.shape, x.dtype) for x in arrays), structure)
