"""Runs jobs in several processes, which compile side by side and then take the GPU strictly in turn.

A job is a function that prepares, and returns the function that measures.
"""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

type Job = Callable[[], Callable[[], dict]]

PATIENCE_S = float(os.environ.get("JAXATTN_BENCH_PATIENCE", 600))


def run(groups: list[dict[object, Job]]) -> dict[object, dict]:
    """Each group gets a process. A job that fails gives {"failed": why}, and the others go on."""
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1"}  # they share the GPU and the cores
    context, workers = multiprocessing.get_context("spawn"), []
    for group in filter(None, groups):
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(group, theirs), daemon=True)
        process.start()
        theirs.close()
        workers.append((group, process, ours))
    deadline = time.monotonic() + PATIENCE_S
    ready = [_receive(pipe, deadline - time.monotonic()) is not None for _, _, pipe in workers]
    for (_, process, _), is_alive in zip(workers, ready, strict=True):
        if not is_alive:
            process.kill()  # or it would disturb the others' times
    results = {}
    for (group, process, pipe), is_alive in zip(workers, ready, strict=True):
        if is_alive:
            pipe.send("go")
        for key in group:
            result = _receive(pipe) if is_alive else None
            is_alive = result is not None
            results[key] = result or {"failed": "its process died or hung"}
            print(key, results[key], flush=True)
        process.kill()  # and so frees its GPU memory
        process.join()
    return results


def deal(jobs: dict[object, Job], processes: int) -> list[dict[object, Job]]:
    return [dict(list(jobs.items())[i::processes]) for i in range(processes)]


def _receive(pipe: Connection, seconds: float = PATIENCE_S) -> dict | None:
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else None
    except (EOFError, ConnectionError):
        return None


def _work(group: dict[object, Job], pipe: Connection) -> None:
    prepared = [_attempt(job) for job in group.values()]
    pipe.send({})
    pipe.recv()
    for measure in prepared:
        pipe.send(_attempt(measure) if callable(measure) else measure)


def _attempt[T](function: Callable[[], T]) -> T | dict:
    try:
        return function()
    except Exception:
        return {"failed": traceback.format_exc(limit=-2)[-600:]}
