import dataclasses
import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from jaxattn.attention import paged_attention
from jaxattn.cache import append_kv
from jaxattn.step import Capacity, Drafter, DraftModel, Request, State, Status, compiler_options, run_steps, step
from jaxattn.step.admission import ENTRIES_PER_ROW, LEAST_ROWS_PER_CALL
from jaxattn.step.advance import adapt_draft_length
from tests.slow import slow
from tests.step.toys import HEAD_DIM, NEARLY_TOY, TOY, Toy, decode_greedily, log_softmax, mixed_requests, random_prompts

take_step = jax.jit(step, donate_argnames="state")
fork = jax.jit(State.fork, donate_argnums=0)
preempt = jax.jit(State.preempt, donate_argnums=0)

SMALL = Capacity(batch=4, max_length=96, pages=24, page_size=4, cache_dtype=jnp.float32, prefill_tokens=16)
DRAFTER = DraftModel(NEARLY_TOY, length=3)


def ints(*values):
    return np.array(values, np.int32)


def tables(state):
    return [np.array(pool.page_table) for pool in state.pools]


def owned(table):
    return set(table[table >= 0].tolist())


def new_tokens(emitted, row):
    return [token for token in emitted.tokens.tolist()[row] if token >= 0]


def assert_follows(toy, text, emitted, row):
    """Add the row's new tokens to `text`, checking that the model saw all of it and nothing else."""
    for token, logprob in zip(new_tokens(emitted, row), emitted.logprobs.tolist()[row], strict=False):
        assert logprob == pytest.approx(log_softmax(toy.reference_logits(text))[token], abs=1e-5)
        text.append(token)


class Batching(stateful.RuleBasedStateMachine):
    drafter = None
    rows = st.integers(0, SMALL.batch - 1)

    def __init__(self):
        super().__init__()
        self.state = State.create(TOY, SMALL, self.drafter)
        self.texts, self.requests = {}, {}

    @stateful.rule(row=rows, seed=st.integers(0, 999), sampled=st.booleans())
    def admit(self, row, seed, sampled):
        [request] = mixed_requests(seed, 1, sampled=sampled)
        self.state = self.state.admit({row: request})
        self.texts[row], self.requests[row] = list(request.prompt), request

    @stateful.rule(count=st.integers(1, 8))
    def step(self, count):
        for _ in range(count):
            self.state, emitted = take_step(TOY, self.state, self.drafter)
            for row, status in enumerate(self.state.rows.status.tolist()):
                assert row in self.texts or not new_tokens(emitted, row)
                assert_follows(TOY, self.texts.get(row), emitted, row)
                if row in self.texts and status != Status.RUNNING:
                    text, request = self.texts.pop(row), self.requests[row]
                    assert request.temperature or text[len(request.prompt) :] == decode_greedily(TOY, request)[0]

    @stateful.rule(parents=st.lists(rows, min_size=4, max_size=4), stream=st.integers(0, 99))
    def fork(self, parents, stream):
        self.state = fork(self.state, ints(*parents), stream + ints(0, 1, 2, 3))
        self.requests = {row: self.requests[parent] for row, parent in enumerate(parents) if parent in self.texts}
        self.texts = {row: self.texts[parents[row]][:] for row in self.requests}

    @stateful.rule(row=rows)
    def finish(self, row):
        self.state = self.state.admit({row: None})
        self.texts.pop(row, None)

    @stateful.rule(row=rows)
    def preempt(self, row):
        self.state = preempt(self.state, np.arange(SMALL.batch) == row)

    @stateful.invariant()
    def every_page_is_free_or_counted_by_its_owners(self):
        rows = jax.device_get(self.state.rows)
        for pool, table in zip(self.state.pools, tables(self.state), strict=True):
            owners = [np.argwhere(table == page).tolist() for page in range(pool.pages)]
            assert jax.jit(type(pool).reference_counts)(pool).tolist() == list(map(len, owners))
            for entries in owners:
                for row, column in entries:
                    first, end = column * pool.page_size, (column + 1) * pool.page_size
                    assert first < len(self.texts.get(row, ()))
                    assert pool.window is None or end > rows.cached[row] - pool.window.recent + 1
                    if len(entries) > 1:
                        assert end <= rows.cached[row]
                        assert self.texts[row][:end] == self.texts[entries[0][0]][:end]
        assert not any(cache.overflowed for cache in (*self.state.caches, *self.state.memory.caches))

    def teardown(self):
        # Alone, a request takes at most 39 steps to decode and 6 to prefill.
        for _ in range(SMALL.batch * 45):
            if self.texts:
                self.step(1)
        assert not self.texts
        assert not any(map(owned, tables(self.state)))


@pytest.mark.parametrize("drafter", [None, slow(DRAFTER)], ids=["plain", "speculative"])
def test_pages_are_conserved_and_every_request_finishes(drafter):
    machine = type("Machine", (Batching,), {"drafter": drafter})
    stateful.run_state_machine_as_test(machine, settings=hypothesis.settings(stateful_step_count=30))


def run_until(state, done, drafter=None):
    for _ in range(200):
        if done(jax.device_get(state.rows)):
            return state
        state, _ = take_step(TOY, state, drafter)
    pytest.fail("the rows never got there")


def test_a_dry_pool_preempts_the_latest_row_which_resumes_from_its_cached_pages():
    first, second = (Request(prompt, max_new_tokens=20) for prompt in random_prompts(0, [40, 40]))
    state = State.create(TOY, SMALL).admit({3: first, 0: second})
    state = run_until(state, lambda rows: rows.length[0] > 40)
    state = run_until(state, lambda rows: rows.cached[0] == 0)
    assert state.rows.cached.tolist()[3] > 40
    assert not owned(tables(state)[0][0])
    state = run_until(state, lambda rows: rows.cached[0] > 0)
    assert state.rows.cached.tolist()[0] > 32  # A step feeds at most 16 tokens.
    rows = jax.device_get(run_until(state, lambda rows: not (rows.status == Status.RUNNING).any()).rows)
    assert rows.tokens[0, 40:60].tolist() == decode_greedily(TOY, second)[0]


def test_a_row_that_is_preempted_by_hand_computes_everything_again():
    """That is how a loop of one's own gets rid of the keys of old weights."""
    state = State.create(TOY, SMALL).admit({0: Request([1] * 50)})
    state = preempt(run_until(state, lambda rows: rows.length[0] > 50), np.ones(4, bool))
    assert take_step(TOY, state, None)[0].rows.cached.tolist()[0] == 16


def test_the_latest_row_waits_for_a_page_and_resumes_without_recomputing():
    # The first row fills 20 pages and never needs another; the second has the other four.
    first, second = random_prompts(0, [77, 15])
    state = State.create(TOY, SMALL).admit({0: Request(first, max_new_tokens=4), 1: Request(second, max_new_tokens=8)})
    state = run_until(state, lambda rows: rows.length[0] > 77)
    cached = []
    for _ in range(6):
        state, _ = take_step(TOY, state, None)
        cached.append(state.rows.cached.tolist()[1])
    assert cached == sorted(cached)
    assert cached.count(16) > 1
    assert cached[-1] > 16


def test_prompts_go_in_chunks_beside_a_decoding_row():
    short, long = random_prompts(0, [2, 60])
    state, _ = take_step(TOY, State.create(TOY, SMALL).admit({0: Request(short)}), None)
    state = state.admit({1: Request(long)})
    for cached in 16, 32, 48, 60:
        state, emitted = take_step(TOY, state, None)
        assert state.rows.cached.tolist()[1] == cached
        assert [len(new_tokens(emitted, row)) for row in range(2)] == [1, cached == 60]


@pytest.mark.parametrize(("drafter", "places"), [(None, 4 + 16), (DRAFTER, 4 * 4 + 16)])
def test_prompts_take_the_places_of_idle_rows(drafter, places):
    state = State.create(TOY, SMALL, drafter).admit({1: Request([1] * 40), 3: Request([2] * 40)})
    assert take_step(TOY, state, drafter)[0].rows.cached.tolist() == [0, 16, 0, places - 16]


def test_when_pages_run_short_drafts_are_dropped_before_requests():
    first, second = random_prompts(0, [77, 15])
    state = State.create(TOY, SMALL, DRAFTER).admit({1: Request(first, max_new_tokens=4), 0: Request(second)})
    state = run_until(state, lambda rows: rows.length[0] == 16, DRAFTER)
    assert len(owned(tables(state)[0])) == SMALL.pages
    before = state.rows.cached.tolist()
    state, emitted = take_step(TOY, state, DRAFTER)
    assert (emitted.drafted.tolist()[0], len(new_tokens(emitted, 0))) == (0, 1)
    assert state.rows.cached.tolist()[1] > before[1] > 0


def test_forks_under_a_window_match_unforked_runs_and_free_every_page():
    toy, [prompt] = Toy(TOY.table, windows=(32,)), random_prompts(0, [70])
    state = State.create(toy, Capacity(batch=2, max_length=128, pages=16, page_size=16, cache_dtype=jnp.float32))
    state, _ = take_step(
        toy, state.admit({0: Request(prompt, max_new_tokens=20, temperature=2.0, seed=0)}, hold=[0]), None
    )
    state, texts = fork(state, ints(0, 0), ints(0, 1)), [prompt[:], prompt[:]]
    assert len(owned(tables(state)[0])) == 2 + 2  # Positions 32 to 63 are shared, and each has its own from 64.
    for _ in range(20):
        state, emitted = take_step(toy, state, None)
        for row, text in enumerate(texts):
            assert_follows(toy, text, emitted, row)
    assert len(texts[0]) == len(texts[1]) == 90
    assert texts[0] != texts[1]
    assert state.pools[0].reference_counts().tolist() == [0] * 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Probe(Toy):
    """A token's value is its id, and the best next token is twice the mean: after 1 to n, that is n + 1."""

    def extend(self, tokens, caches, batches):
        rows = batches[0].page_table, batches[0].lengths, batches[0].q_lengths
        v = jnp.broadcast_to(tokens.astype(jnp.float32)[..., None, None], (*tokens.shape, 1, HEAD_DIM))
        cache = append_kv(caches[0], 0 * v, v, *rows)
        return paged_attention(0 * v, cache, *rows, implementation="xla")[..., 0, :1], [cache]

    def logits(self, hidden):
        return -abs(jax.lax.broadcast_to_rank(jnp.arange(self.vocab_size, dtype=jnp.float32), hidden.ndim) - 2 * hidden)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scripted(Drafter):
    drafts: jax.Array
    length = 4

    def propose(self, memory, rows, pools, counts):
        return self.drafts, memory


PROBE, SILENT = Probe(np.zeros((1, 1024), np.float32), windows=(None,)), Scripted(np.full((2, 4), -1, np.int32))
PROBED = Capacity(batch=2, max_length=64, page_size=16, cache_dtype=jnp.float32, prefill_tokens=6)


@pytest.mark.parametrize("chunks_before_fork", [0, 1, 2])
def test_a_fork_during_prefill_shares_only_what_is_written(chunks_before_fork):
    state = State.create(PROBE, PROBED, SILENT)
    stale = np.full((1, 8 * 16, 1, HEAD_DIM), 1000, np.float32)
    cache = jax.jit(append_kv)(state.caches[0], 0 * stale, stale, ints(*range(8))[None], ints(8 * 16))
    state = state.replace(caches=[cache]).admit({0: Request(range(1, 34), max_new_tokens=1)})
    for _ in range(chunks_before_fork):
        state, _ = take_step(PROBE, state, SILENT)
    assert state.rows.cached.tolist()[0] == 16 * chunks_before_fork
    state = fork(state, ints(0, 0), ints(0, 1))
    for _ in range(6):
        state, _ = take_step(PROBE, state, SILENT)
    assert np.array(state.rows.tokens)[:, 33].tolist() == [2 * 17, 2 * 17]


def test_each_row_rolls_back_its_own_rejected_drafts_and_frees_their_pages():
    state = State.create(PROBE, PROBED, SILENT).admit({0: Request(range(1, 14))})
    state, _ = take_step(PROBE, state, SILENT)
    state = fork(state, ints(0, 0), ints(0, 0))
    assert state.rows.length.tolist() == [14, 14]

    state, emitted = take_step(PROBE, state, Scripted(np.int32([[15, 1000, 1000, 1000], [15, 16, 17, 18]])))
    assert emitted.tokens.tolist() == [[15, 16, -1, -1, -1], [15, 16, 17, 18, 19]]
    assert (emitted.accepted.tolist(), state.rows.cached.tolist()) == ([1, 4], [15, 18])
    assert (tables(state)[0] >= 0).sum(axis=1).tolist() == [1, 2]
    assert state.rows.draft_length.tolist() == [3, 4]

    state, emitted = take_step(PROBE, state, SILENT)
    assert state.rows.cached.tolist() == [16, 19]
    assert np.array(emitted.tokens)[:, 0].tolist() == [2 * 8.5, 2 * 10]


def test_a_stop_inside_an_accepted_run_cuts_it_at_the_earliest_match():
    stops = Request([1, 2], stop_sequences=[[5, 6, 7], [4, 5]])
    state = State.create(PROBE, PROBED, SILENT).admit({0: stops, 1: Request([1, 2], max_new_tokens=4)})
    state, _ = take_step(PROBE, state, SILENT)
    state, emitted = take_step(PROBE, state, Scripted(np.int32([[4, 5, 6, 7]] * 2)))
    assert emitted.tokens.tolist() == [[4, 5, -1, -1, -1], [4, 5, 6, -1, -1]]
    assert state.rows.status.tolist() == [Status.STOP_SEQUENCE, Status.LENGTH]
    assert state.rows.length.tolist() == [5, 6]


def test_the_draft_length_grows_by_two_and_shrinks_by_one():
    adapt = jax.jit(functools.partial(adapt_draft_length, most=5))
    lengths = adapt(ints(2, 2, 4, 1, 3), drafted=ints(2, 2, 4, 1, 0), accepted=ints(2, 1, 4, 0, 0))
    assert lengths.tolist() == [4, 1, 5, 1, 3]


def test_admission_refuses_what_the_state_cannot_hold():
    state = State.create(TOY, SMALL)
    with pytest.raises(ValueError, match=r"row 2: the prompt with max_new_tokens has 122 entries, but max_length=96"):
        state.admit({2: Request([1] * 90)})
    with pytest.raises(ValueError, match="row=4 must be a whole number from 0 to 3"):
        state.admit({4: Request([1])})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda state: state.admit([Request([1])]), "must map rows to requests"),
        (lambda state: state.admit({0: [1, 2]}), "must map rows to requests"),
        (lambda state: state.admit({0: Request([1])}, hold=[1]), "hold names row 1, which gets no request"),
        (lambda state: state.admit({0: Request([1], stop="a")}), "needs a tokenizer"),
        (lambda state: state.preempt(ints(2)), "mask has dtype int32"),
        (lambda state: state.preempt([True]), r"mask has shape \(1,\); it must be \[batch=4\]"),
        (lambda state: fork(state, ints(0, 0)), r"parents has shape \(2,\)"),
        (lambda state: fork(state, ints(0, 0, 0, 0), ints(1)), r"streams has shape \(1,\)"),
        (lambda _: State.create(TOY, SMALL, NEARLY_TOY), r"drafter is a Toy; .*DraftModel\(model\)"),
        (lambda _: State.create({"weights": TOY.table}, SMALL), "model is a dict, which has no vocab_size"),
    ],
)
def test_a_slip_in_a_loop_of_ones_own_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(State.create(TOY, SMALL))


def test_a_row_with_no_token_left_to_choose_ends_without_a_banned_one():
    toy = Toy(np.where(np.arange(TOY.vocab_size) == 3, TOY.table, np.float32("-inf")))
    requests = Request([1], banned_tokens=[0, 3]), Request([1], end_tokens=[3], min_new_tokens=1, temperature=1.0)
    state, emitted = take_step(toy, State.create(toy, SMALL).admit(dict(enumerate([*requests, Request([1])]))), None)
    assert emitted.tokens.tolist()[:3] == [[-1], [-1], [3]]
    assert state.rows.status.tolist()[:3] == [Status.NAN, Status.NAN, Status.RUNNING]


def test_logits_and_drafts_of_the_wrong_width_are_refused():
    state = State.create(PROBE, PROBED, SILENT)
    with pytest.raises(ValueError, match=r"drafter.propose.* has shape \(2, 1\); it must be \[batch=2, length=4\]"):
        take_step(PROBE, state, Scripted(np.int32([[1], [2]])))
    with pytest.raises(ValueError, match=r"model.logits.* has shape \(2, 5, 1024\).*vocab_size=1000"):
        take_step(PROBE, state.replace(vocab_size=1000), SILENT)


@pytest.mark.slow
def test_a_loop_of_ones_own_works_in_64_bit_mode():
    [request] = mixed_requests(0, 1)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        state = preempt(State.create(TOY, SMALL, DRAFTER).admit({0: request}), np.ones(4, bool))
        state = fork(state, ints(0, 0, 2, 3), ints(0, 1, 2, 3))
        rows = jax.jit(functools.partial(run_steps, steps=1))(TOY, state, DRAFTER)[0].rows
        assert rows.cached.tolist()[1] > 0
        rows = jax.device_get(run_until(state, lambda rows: Status.RUNNING not in rows.status, DRAFTER).rows)
    assert rows.tokens[1, len(request.prompt) : rows.length[1]].tolist() == decode_greedily(TOY, request)[0]


def test_admission_leaves_the_old_state_whole_and_takes_more_rows_and_tokens_than_one_call_carries():
    entries = LEAST_ROWS_PER_CALL * ENTRIES_PER_ROW
    capacity = Capacity(batch=40, max_length=entries + 100, pages=300)
    empty, prompts = State.create(TOY, capacity), random_prompts(0, [entries - 1, *range(1, 40)])
    options = {"banned_tokens": [3, 1, 2], "logit_bias": {5: 0.5, 4: -2.0}}  # The first row's bans straddle two calls.
    rows = jax.device_get(empty.admit({39 - i: Request(prompt, **options) for i, prompt in enumerate(prompts)}).rows)
    assert rows.banned_tokens[:, :3].tolist() == [[3, 1, 2]] * 40
    assert (rows.biased_tokens[:, :2].tolist(), rows.biases[:, :2].tolist()) == ([[5, 4]] * 40, [[0.5, -2.0]] * 40)
    assert [tokens[:length].tolist() for tokens, length in zip(rows.tokens, rows.length, strict=True)] == prompts[::-1]
    assert rows.rank.tolist() == list(range(40))[::-1]
    assert empty.rows.status.tolist() == [Status.EMPTY] * 40


def test_a_step_refuses_a_drafter_that_the_state_was_not_made_for():
    with pytest.raises(ValueError, match=r"State\.create"):
        take_step(TOY, State.create(TOY, SMALL), DRAFTER)


@pytest.mark.parametrize(
    ("drafter", "prefill"), [(None, False), slow(DraftModel(PROBE), True)], ids=["decode", "mixed"]
)
def test_steps_alias_the_whole_cache_and_their_temporaries_hold_no_copy_of_it(drafter, prefill):
    steps = jax.jit(functools.partial(run_steps, steps=4, prefill=prefill), donate_argnums=1)

    def measure(pages):
        state = State.create.eval_shape(PROBE, Capacity(batch=2, max_length=128, pages=pages, page_size=16), drafter)
        memory = steps.lower(PROBE, state, drafter).compile().memory_analysis()
        cached = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((state.caches, state.memory)))
        assert memory.alias_size_in_bytes >= cached
        return memory.temp_size_in_bytes

    # One copy of the smallest array in the large cache would be 128 bytes a page. The allocator takes a dozen words.
    assert measure(16384) <= measure(64) + 48 * 16384


def test_compiler_options_leave_what_goes_in_a_cuda_graph_to_xla(monkeypatch):
    """With loops in it, a model's own `while_loop` can hang the GPU."""
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    assert compiler_options() == {"xla_gpu_enable_triton_gemm": False}


def test_compiler_options_give_way_to_the_users_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert compiler_options() == {}
