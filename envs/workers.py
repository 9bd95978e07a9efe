"""Holds objects in another process, or in this one, behind the same two calls: `send` and `receive`.

multiprocessing would either fork a GL context, which hangs, or run the caller's script again in each worker.
"""

import contextlib
import os
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from envs import gl
from envs.errors import UserError
from envs.own import checks

# Ctrl-C and schedulers signal every process of a job, and a run needs its workers in order to save.
START = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
from envs.workers import serve
serve(int(sys.argv[1]))
"""
# The workers are the parallelism. Mesa and the numerical libraries would each start a thread for every core.
ONE_THREAD = {"LP_NUM_THREADS": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Here:
    """Does each job at once, in this process."""

    def __init__(self) -> None:
        self.held: dict[str, Any] = {}

    def send(self, job: Callable[..., Any], *inputs: Any) -> None:
        """A job is a function of the held objects and these inputs."""
        self._answer = job(self.held, *inputs)

    def receive(self) -> Any:
        return self._answer

    def close(self) -> None:
        while self.held:
            self.held.popitem()[1].close()

    def wait(self) -> None:
        pass


class Worker:
    """Does each job in a process of its own, which ends when this one closes the line, or dies."""

    def __init__(self, renderer: str | None, silent: bool) -> None:
        ours, theirs = socket.socketpair()
        environ = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            command = [sys.executable, "-P", "-c", START, str(theirs.fileno())]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environ, pass_fds=[theirs.fileno()])
        self.line = Connection(ours.detach())
        self.line.send((renderer, gl.training_gpu, silent))

    def send(self, job: Callable[..., Any], *inputs: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports its death
            self.line.send((job, inputs))

    def receive(self) -> Any:
        try:
            answer = self.line.recv()
        except (EOFError, ConnectionError):
            cause = f"An environment's process died with status {self.process.wait()}"
            raise UserError(f"{cause}. If memory is short, lower --num-envs.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self.line.close()

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is in the middle of a long job
            self.process.wait(2)
        self.process.kill()
        self.process.wait()


def serve(descriptor: int) -> None:
    """A worker's whole life."""
    line = Connection(descriptor)
    with contextlib.closing(Here()) as here, contextlib.suppress(EOFError, OSError):
        gl.inherited, gl.training_gpu, checks.silent = line.recv()
        while True:
            job, inputs = line.recv()
            try:
                answer = job(here.held, *inputs)
            except (UserError, MemoryError) as error:
                answer = error
            except Exception:
                answer = RuntimeError(f"An environment failed in its process:\n{traceback.format_exc()}")
            line.send(answer)
