"""Compiling an engine's programs side by side, those that it needs first before the others."""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax

LOAD_SECONDS = 1.5  # within which a program should come from JAX's persistent cache


class Compiler[Key: Hashable]:
    """Programs are lowered on the caller's thread, and compiled on others. A later `jit` finds them in JAX's cache.

    Attributes:
        awaited: The programs that have been waited for. Unlike what has finished, that does not depend on timing, so
            all the processes of a mesh agree on it.
    """

    def __init__(self, upcoming: Sequence[Key]):
        self.awaited: dict[Key, jax.stages.Compiled] = {}
        self._upcoming, self._threads = upcoming, ThreadPoolExecutor()
        self._futures: dict[Key, Future[jax.stages.Compiled]] = {}

    def wait(self, keys: Iterable[Key], lower: Callable[[Key], jax.stages.Lowered]) -> None:
        """Compile these programs. Until they are ready, start on the upcoming ones."""

        def start(key: Key) -> Future[jax.stages.Compiled]:
            if key not in self._futures:
                self._futures[key] = self._threads.submit(lower(key).compile)
            return self._futures[key]

        try:
            with _collector_paused():
                needed = {key: start(key) for key in keys}
                if not self.awaited and jax.config.values["jax_compilation_cache_dir"]:
                    wait(needed.values(), LOAD_SECONDS)  # Lowering another would hold up the first token for longer.
                for key in self._upcoming:
                    if not all(future.done() for future in needed.values()):
                        start(key)
            self.awaited |= {key: future.result() for key, future in needed.items()}
        except BaseException:
            self._threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for them.
            self._threads, self._futures = ThreadPoolExecutor(), {}
            raise


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes so many lasting objects that Python's search for garbage would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
