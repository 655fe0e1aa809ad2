"""Real processes, on loopback. Each is forked from one that has imported the slow libraries, but none of memopt."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import runpy
import socket
import sys
import tempfile
import time
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "transformers.trainer", "pytest"),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")),
        *("wandb", "hydra"),  # for fairseq
        # Numba imports these with its first kernel.
        *("numba.np.arraymath", "numba.np.linalg", "numba.cpython.unicode", "numba.typed.typeddict"),
    ]
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _run_script(arguments, environment, folder, log):
    gc.freeze()  # or each collection would visit the libraries' objects, and so copy their pages
    gc.set_threshold(100_000)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = arguments
    sys.path.insert(0, str(Path(arguments[0]).parent))
    runpy.run_path(arguments[0], run_name="__main__")


def _ranks(processes):
    """The variables that torchrun would set."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    return [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(processes)] if processes > 1 else [{}]


def run_script(*arguments, processes=1, env=None, cwd=None, succeeds=True, timeout=600):
    """Returns all that the processes printed. When one fails, the others are stopped."""
    with tempfile.NamedTemporaryFile("r") as log:
        environments = [{**os.environ, **rank, **(env or {})} for rank in _ranks(processes)]
        jobs = [
            _context.Process(
                target=_run_script,
                args=(list(map(str, arguments)), {k: str(v) for k, v in each.items()}, cwd or os.getcwd(), log.name),
            )
            for each in environments
        ]
        deadline = time.monotonic() + timeout
        try:
            for job in jobs:
                job.start()
            while (running := [job for job in jobs if job.exitcode is None]) and not any(job.exitcode for job in jobs):
                finished = multiprocessing.connection.wait([j.sentinel for j in running], deadline - time.monotonic())
                assert finished, f"timed out:\n{log.read()[-6000:]}"
        finally:
            for job in jobs:
                job.kill()
                job.join()
        output = log.read()
    assert all(job.exitcode == 0 for job in jobs) == succeeds, output[-6000:]
    return output


def run_code(code, **keywords):
    """As `python -c`, for code that does not mind which libraries are imported already."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder) / "script.py").write_text(code)
        return run_script(script, **keywords)
