"""Running some of an engine's samples to their end."""

from collections.abc import Callable, Sequence

from tqdm import tqdm  # type: ignore[import-untyped]

from jaxattn.engine.completion import Completion
from jaxattn.engine.ledger import Ledger, Tracked

type OnUpdate = Callable[[int, Completion], object]


def run_job(ledger: Ledger, samples: Sequence[Tracked], on_update: OnUpdate | None, progress: bool) -> list[Completion]:
    """The samples' completions. After any exception they are all left in the ledger, finished or cancelled."""
    indices, finished = {sample.id: index for index, sample in enumerate(samples)}, dict[int, Completion]()

    def report(sample: Tracked) -> None:
        if on_update:
            on_update(indices[sample.id], sample.snapshot())
        if sample.is_finished:
            finished[sample.id] = sample.snapshot()
        ledger.changed.discard(sample.id)

    try:
        ledger.add(samples)
        with progress_bar(len(samples), show=progress) as bar:
            while len(finished) < len(samples):
                ledger.loop.advance()
                for id in sorted(id for id in ledger.changed if id in indices):
                    if on_update or ledger.samples[id].is_finished:
                        report(ledger.samples[id])
                bar.update(len(finished) - bar.n)
        ledger.loop.finish_compiling()
        completions = [finished[id] for id in indices]
        ledger.mark_reported(finished)
    except BaseException as error:
        unreported = [sample for sample in samples if sample.is_finished and sample.id not in finished]
        ledger.cancel(indices)
        keep_in(error, [sample.snapshot() for sample in samples])
        if on_update and not isinstance(error, Exception):  # After Ctrl-C, the callback is not at fault.
            for sample in unreported:
                on_update(indices[sample.id], sample.snapshot())
        raise
    return completions


def keep_in(error: BaseException, completions: object) -> None:
    """A call that raises returns nothing, so its exception carries the work that was done."""
    vars(error)["completions"] = completions


def check_callback(on_update: object) -> None:
    if on_update is not None and not callable(on_update):
        raise ValueError(f"on_update={on_update!r:.60} must be a function of an index and a completion, or None")


def progress_bar(total: int, *, show: bool) -> tqdm:
    """Counts finished completions. It appears only on a terminal, and only after a few seconds."""
    return tqdm(total=total, unit="completion", delay=3, leave=False, miniters=0, disable=None if show else True)
