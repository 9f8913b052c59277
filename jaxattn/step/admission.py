"""Putting requests into rows. Only the new rows and their own tokens go to the device, in pieces of one shape."""

import array
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxattn.packing import row_starts
from jaxattn.step.capacity import Capacity
from jaxattn.step.pool import PagePool
from jaxattn.step.request import MAX_LENGTH, Request
from jaxattn.step.rows import Rows
from jaxattn.step.schedule import Pools, preempt_rows, ranks
from jaxattn.step.seeds import request_key
from jaxattn.step.stopping import Status, Thinking

# A call costs the host as much as many rows do, and the device in proportion to its room. So it has room for an eighth
# of the batch, or this many rows if that is more, and for this many entries of tables for each.
LEAST_ROWS_PER_CALL, ENTRIES_PER_ROW = 16, 1024
FIRST_DRAFT_LENGTH = 4
_ROW_TABLES = "tokens", "banned_tokens", "biased_tokens", "biases"  # in the order of `_tables`


class Hints(NamedTuple):
    """The page of one pool that held each page's worth of a row's tokens, or -1, and its version then."""

    pages: Sequence[int]
    versions: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Admission:
    """A request, and where it starts.

    Attributes:
        seed: The request's own, or a fresh one if it has none.
        stream: The sample's number.
        output: The tokens that it has generated already.
        thinking_cursor: As in `Rows`, after that output.
        is_held: As in `Rows`.
        most_reused: The most of its tokens that may come from cached pages.
        score_from: As in `Rows`.
        hints: For each pool, or none at all.
    """

    request: Request
    seed: int = 0
    stream: int = 0
    output: Sequence[int] = ()
    thinking_cursor: int = 0
    is_held: bool = False
    most_reused: int = MAX_LENGTH
    score_from: int = MAX_LENGTH
    hints: Sequence[Hints] = ()

    def tokens(self) -> MutableSequence[int]:
        """The prompt and the output, in a new array."""
        return array.array("i", self.request.packed_prompt) + array.array("i", self.output)


def empty_rows(capacity: Capacity) -> Rows:
    """A batch with no request in it."""
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (capacity.batch, *x.shape)), _empty_row(capacity))
    return rows._replace(
        tokens=jnp.full((capacity.batch, capacity.max_length), -1, jnp.int32),
        banned_tokens=jnp.full((capacity.batch, capacity.max_banned), -1, jnp.int32),
        biased_tokens=jnp.full((capacity.batch, capacity.max_logit_bias), -1, jnp.int32),
        biases=jnp.zeros((capacity.batch, capacity.max_logit_bias), jnp.float32),
        rank=jnp.arange(capacity.batch, dtype=jnp.int32),
    )


def admit(
    rows: Rows, pools: Pools, capacity: Capacity, admissions: Mapping[int, Admission | None]
) -> tuple[Rows, Pools]:
    """Put each admission in the row of its key, in order; None empties a row. It consumes `rows` and `pools`."""
    for upload in _uploads(admissions, capacity, len(pools)):
        rows, pools = _write(rows, pools, *upload)
    return rows, pools


def lower_admit(rows: Rows, pools: Pools, capacity: Capacity) -> jax.stages.Lowered:
    """The program that `admit` runs."""
    return _write.lower(rows, pools, *next(_uploads({0: None}, capacity, len(pools))))


@jax.enable_x64(False)
def select_rows(rows: Rows, pools: Pools, sources: Int[Array, " selected"]) -> tuple[Rows, Pools]:
    """A batch of another size, whose row i is row `sources[i]`, or empty for -1. No row may be taken twice."""
    is_empty, last = sources < 0, len(rows.rank)
    rows = jax.tree.map(lambda x: x[sources], rows)
    rows = rows._replace(
        status=jnp.where(is_empty, int(Status.EMPTY), rows.status), rank=ranks(jnp.where(is_empty, last, rows.rank))
    )
    return preempt_rows(rows, tuple(pool.select(sources) for pool in pools), is_empty)


def _uploads(
    admissions: Mapping[int, Admission | None], capacity: Capacity, pools: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The records and the piece for each call of `_write`."""
    most_rows = max(capacity.batch // 8, LEAST_ROWS_PER_CALL)
    size, room = min(capacity.batch, most_rows), most_rows * ENTRIES_PER_ROW
    for group in itertools.batched(admissions.items(), size):
        records, entries = np.full(size, -1, _record_type(capacity, pools)), array.array("i")
        for index, (row, admission) in enumerate(group):
            tables = _tables(admission, pools)
            records[index] = row, list(map(len, tables)), *jax.tree.leaves(_settings(admission, capacity))
            for table in tables:
                entries.extend(table)
        for start in range(0, len(entries) or 1, room):
            piece, values = np.zeros(1 + room, np.int32), entries[start : start + room]
            piece[0], piece[1 : 1 + len(values)] = start, values
            yield records.view(np.int32).reshape(size, -1), piece


def _settings(admission: Admission | None, capacity: Capacity) -> Rows:
    """One row on the host, in Python's numbers, with empty tables in place of the wide ones."""
    status = Status.RUNNING if admission else Status.EMPTY
    admission = admission or _NOBODY
    request, width = admission.request, capacity.max_stop
    prompt_length, limit = len(request.prompt), request.thinking
    stop_sequences: Any = np.full((capacity.stop_sequences, width), -1, np.int32)
    for padded, sequence in zip(stop_sequences, request.stop_sequences, strict=False):
        padded[-len(sequence) :] = sequence
    thinking: dict[str, Any] = {
        "max_tokens": int(limit.max_tokens) if limit else 0,
        "end_token": int(limit.end_token) if limit else 0,
        "closing": _padded(limit.closing if limit else (), width),
        "close_on_end": bool(limit and limit.close_on_end),
    }
    settings: dict[str, Any] = {
        "length": prompt_length + len(admission.output),
        "cached": 0,
        "reused": prompt_length,
        "status": int(status),
        "rank": 0,
        "is_held": bool(admission.is_held),
        "thinking_cursor": admission.thinking_cursor,
        "draft_length": FIRST_DRAFT_LENGTH,
        "beam_logprob": 0.0,
        "prompt_length": prompt_length,
        "score_from": admission.score_from,
        "min_length": prompt_length + int(request.min_new_tokens),
        "max_length": min(request.max_length, capacity.max_length),
        "key": request_key(admission.seed, request.packed_prompt),
        "stream": np.uint32(admission.stream),
        "temperature": float(request.temperature),
        "top_k": int(request.top_k),
        "top_p": float(request.top_p),
        "min_p": float(request.min_p),
        "repetition_penalty": float(request.repetition_penalty),
        "frequency_penalty": float(request.frequency_penalty),
        "presence_penalty": float(request.presence_penalty),
        "banned_count": len(request.banned_tokens),
        "biased_count": len(request.logit_bias or ()),
        "is_constrained": request.constraint is not None,
        "wants_top": bool(request.top_logprobs),
        "end_tokens": _padded(request.end_tokens or (), width),
        "stop_sequences": stop_sequences,
    }
    return Rows(**settings, **_NO_TABLES, thinking=Thinking(**thinking))


_NOBODY = Admission(Request([0]))
_NO_TABLES: dict[str, Any] = dict.fromkeys(_ROW_TABLES, np.zeros(0, np.int32))


def _empty_row(capacity: Capacity) -> Rows:
    narrow = {int: np.int32, float: np.float32}
    return jax.tree.map(lambda x: np.array(x, narrow.get(type(x))), _settings(None, capacity))


@functools.lru_cache(64)
def _record_type(capacity: Capacity, pools: int) -> np.dtype:
    """A row's index, the lengths of its `_tables` and its `_settings`, in 32-bit words. Each upload has its cost."""
    fields = [(np.int32 if x.dtype == bool else x.dtype, x.shape) for x in jax.tree.leaves(_empty_row(capacity))]
    return np.dtype([("", *x) for x in [(np.int32, ()), (np.int32, (len(_ROW_TABLES) + 2 * pools,)), *fields]])


def _from_words[T](words: Int[Array, "group words"], like: T) -> T:
    """The fields of records, stacked. Each leaf of `like` has a leading axis too, of any size."""

    def unpack(part: Array, leaf: Array) -> Array:
        typed = part != 0 if leaf.dtype == bool else lax.bitcast_convert_type(part, leaf.dtype)
        return typed.reshape(len(words), *leaf.shape[1:])

    leaves, structure = jax.tree.flatten(like)
    parts = jnp.split(words, np.cumsum([math.prod(x.shape[1:]) for x in leaves[:-1]]), axis=1)
    return jax.tree.unflatten(structure, map(unpack, parts, leaves))


def _padded(values: Sequence[int], width: int) -> np.ndarray:
    padded = np.full(width, -1, np.int32)
    padded[: len(values)] = values
    return padded


def _tables(admission: Admission | None, pools: int) -> list[Sequence[int]]:
    """What a row puts in the wide tables: those of the rows, and then two of each pool."""
    if admission is None:
        return [()] * (len(_ROW_TABLES) + 2 * pools)
    request, bias = admission.request, admission.request.logit_bias or {}
    biases = np.array([*bias.values()], np.float32).view(np.int32).tolist()
    hints = [x for hints in admission.hints or [Hints((), ())] * pools for x in hints]
    return [admission.tokens(), request.banned_tokens, list(bias), biases, *hints]


@jax.jit(donate_argnames=("rows", "pools"))
@jax.enable_x64(False)
def _write(
    rows: Rows, pools: Pools, records: Int[Array, "group words"], piece: Int[Array, " entries"]
) -> tuple[Rows, Pools]:
    """Writes a piece of the records' tables, which lie end to end. Its first word says where it starts among those.

    The first piece also replaces the rows' settings. A record of -1 is skipped.
    """
    batch, tables, start, value = len(rows.rank), len(_ROW_TABLES) + 2 * len(pools), piece[0], piece[1:]
    narrow = rows._replace(**{x: getattr(rows, x)[:, :0] for x in _ROW_TABLES})
    targets, lengths, new = _from_words(records, (rows.rank, jnp.zeros((1, tables), jnp.int32), narrow))
    lengths, entry = jnp.maximum(lengths, 0).ravel(), start + jnp.arange(len(value))
    nth = jnp.searchsorted(jnp.cumsum(lengths), entry, side="right", method="scan_unrolled")
    row = targets.at[nth // tables].get(mode="fill", fill_value=batch)
    table, column = nth % tables, entry - row_starts(lengths).at[nth].get(mode="clip")

    targets = jnp.where((targets < 0) | (start > 0), batch, targets)
    new = new._replace(rank=batch + jnp.arange(len(targets)))
    rows = jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop") if new.size else old, rows, new)
    is_new = rows.rank >= batch

    def written(x: Array, number: int) -> Array:
        """The table of this number in `_tables`."""
        values = lax.bitcast_convert_type(value, x.dtype)
        return x.at[jnp.where(table == number, row, batch), column].set(values, mode="drop")

    def hinted(pool: PagePool, first: int) -> PagePool:
        pool = pool.free(is_new).forget(is_new)
        return pool.replace(hints=written(pool.hints, first), hint_versions=written(pool.hint_versions, first + 1))

    wide = {name: written(getattr(rows, name), number) for number, name in enumerate(_ROW_TABLES)}
    rows = rows._replace(rank=ranks(rows.rank), **wide)
    return rows, tuple(hinted(pool, len(wide) + 2 * i) for i, pool in enumerate(pools))
