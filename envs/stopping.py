"""How a program ends early: on a signal, on a mistake, or out of memory."""

import contextlib
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from envs.errors import UserError

STOP = threading.Event()  # set by SIGTERM and Ctrl-C during work that has to be saved first
STOPPED = 130  # the exit status after a signal
OUT_OF_MEMORY = re.compile("MemoryError|(out of|allocate|enough) memory|bad_alloc|ALLOC_FAILED")


@contextlib.contextmanager
def on_signal(action: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C and SIGTERM call `action`. They reach only the main thread."""
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                undo.callback(signal.signal, number, signal.signal(number, lambda *_: action()))
        yield


def _interrupt() -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    """Around a `main`: what the user can mend ends in one line, and a signal in status 130."""
    try:
        with on_signal(_interrupt):
            yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (KeyboardInterrupt, MemoryError, RuntimeError) as error:
        if isinstance(error, KeyboardInterrupt) or STOP.is_set():  # Ctrl-C also fails a compiler
            print("Stopped. Run the same command to continue.", file=sys.stderr)
            sys.exit(STOPPED)
        if not OUT_OF_MEMORY.search(repr(error)):
            raise
        sys.exit("error: out of memory. Lower --batch-size, --buffer-size or the layers' width.")
