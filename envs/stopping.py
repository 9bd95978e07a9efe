"""How a script ends early: on a signal, on a mistake, or out of memory."""

import contextlib
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from envs.errors import UserError

STOP = threading.Event()  # set by SIGTERM and Ctrl-C while training
STOPPED = 130  # the exit status after a signal
OUT_OF_MEMORY = re.compile("out of memory|allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


@contextlib.contextmanager
def on_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` on SIGTERM and Ctrl-C. Signals reach only the main thread, so in another it does nothing."""
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: action()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _interrupt() -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    """Around a script's `main`: what the user can mend ends in one line, and a signal in status 130."""
    try:
        with on_stop_signals(_interrupt):
            yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        place = "The GPU" if re.search("CUDA|CUBLAS|CUDNN|HIP", str(error)) else "This machine"
        sys.exit(f"error: {place} ran out of memory. Lower --batch-size, or else --buffer-size or the layers' width.")
    except KeyboardInterrupt:
        print("Stopped. Run the same command to continue.", file=sys.stderr)
        sys.exit(STOPPED)
