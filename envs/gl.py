"""Finds an OpenGL back end that works, before dm_control commits the process to one."""

import functools
import importlib
import os
import subprocess
import sys
import warnings

from envs.errors import UserError

PACKAGES = {"egl": "libegl1 libgl1-mesa-dri", "osmesa": "libosmesa6", "glfw": "libgl1 xvfb"}

# A failed attempt can crash, and leaves PyOpenGL bound to the wrong platform, so each one gets its own process.
PROBE = """
from dm_control import mujoco
from OpenGL import GL
physics = mujoco.Physics.from_xml_string("<mujoco><visual><quality shadowsize='16'/></visual></mujoco>")
physics.render(8, 8)
with physics.contexts.gl.make_current() as context:
    print(context.call(GL.glGetString, GL.GL_RENDERER).decode())
physics.free()
"""


def _probe(backend: str) -> str | None:
    """The name of the device that `backend` draws with, or None if it cannot draw."""
    environ = {**os.environ, "MUJOCO_GL": backend}
    done = subprocess.run([sys.executable, "-c", PROBE], env=environ, capture_output=True, text=True)
    return done.stdout.strip().rpartition("\n")[2] if done.returncode == 0 else None


@functools.cache
def renderer() -> str:
    """Selects a working back end, or checks the one in MUJOCO_GL, and returns its name and its device's."""
    chosen = os.environ.get("MUJOCO_GL")
    for backend in [chosen] if chosen else list(PACKAGES) if sys.platform == "linux" else ["glfw"]:
        if device := _probe(backend):
            os.environ["MUJOCO_GL"] = backend
            loaded = sys.modules.get("dm_control._render")
            if loaded and backend != loaded.BACKEND:  # imported earlier, when it took the first that would import
                importlib.reload(loaded)
            return f"{backend}: {device}"
    if chosen:
        fix = f"Run `apt install {PACKAGES[chosen]}`" if chosen in PACKAGES else "Set it to egl, osmesa or glfw"
        raise UserError(f"MUJOCO_GL={chosen} cannot render here. {fix}, or unset MUJOCO_GL to try each back end.")
    raise UserError(f"No OpenGL back end can render here. Run `apt install {PACKAGES['egl']}` (no GPU is needed).")


def import_dm_control() -> None:
    """Imports dm_control quietly. It loads a GL library even when nothing is drawn, which can fail."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="glfw")  # no display
            importlib.import_module("dm_control.suite")
    except (ImportError, RuntimeError, AttributeError, OSError):
        renderer()  # says what is wrong, if GL is the cause
        raise
