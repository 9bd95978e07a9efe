"""Finds an OpenGL back end that works, before dm_control commits the process to one."""

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

from envs.errors import UserError

PACKAGES = {"egl": "libegl1 libgl1-mesa-dri", "osmesa": "libosmesa6", "glfw": "libgl1 xvfb"}
INSTALL_MUJOCO = "Run `pip install mujoco==4.2.0 dm_control==1.0.54`, and for Meta-World add metaworld==3.0.0."
SOFTWARE = re.compile("llvmpipe|softpipe|swrast|software|osmesa", re.IGNORECASE)

# A failed attempt can crash, and leaves PyOpenGL bound to the wrong platform, so each one gets its own process.
# The last line that it prints is the device's name or the error. Its stderr ends with the noise of cleaning up.
REPORT = """
import sys
sys.excepthook = lambda kind, error, _: print(kind.__name__ + ":", *str(error).split())
"""
SIMULATE = """
from dm_control import mujoco
physics = mujoco.Physics.from_xml_string("<mujoco><visual><quality shadowsize='16'/></visual></mujoco>")
"""
PROBE = f"""{SIMULATE}
from OpenGL import GL
physics.render(8, 8)
with physics.contexts.gl.make_current() as context:
    name = context.call(GL.glGetString, GL.GL_RENDERER).decode()
physics.free()
print(name)
"""

training_gpu: str | None = None  # set by `serve`
inherited: str | None = None  # in a worker, the answer that `renderer` gave its parent


def load_triton() -> None:
    """Loads triton's compiler before Mesa's, if it is installed, as it is with every CUDA build of torch.

    Each brings its own LLVM, and Mesa makes its symbols global. torch's first optimiser imports triton, which would
    then call into Mesa's LLVM and die of a segmentation fault.
    """
    spec = importlib.util.find_spec("triton")
    if sys.platform != "linux" or spec is None or spec.origin is None:
        return
    # If Mesa came first, DEEPBIND makes triton prefer its own symbols. It is a last resort, because it also
    # bypasses an allocator in LD_PRELOAD.
    mesa_came_first = hasattr(ctypes.CDLL(None), "LLVMContextCreate")
    for library in Path(spec.origin).parent.glob("_C/libtriton*.so"):  # a tenth of the time of `import triton`
        ctypes.CDLL(str(library), os.RTLD_DEEPBIND if mesa_came_first else os.RTLD_LOCAL)


load_triton()  # on import, since with MUJOCO_GL set even `import dm_control.suite` loads Mesa


@functools.cache
def renderer() -> str:
    """Selects a working back end, or checks the one in MUJOCO_GL, and returns its name and its device's."""
    if inherited:
        _select(inherited.partition(":")[0])
        return inherited
    chosen = os.environ.get("MUJOCO_GL")
    backends = list(PACKAGES) if sys.platform == "linux" else ["glfw"]
    errors = []
    for backend in [chosen] if chosen else backends:
        works, answer = _probe(backend, PROBE)
        if works:
            _select(backend)
            if training_gpu and SOFTWARE.search(f"{backend}: {answer}"):
                _warn_of_software(f"{backend}: {answer}")
            return f"{backend}: {answer}"
        errors.append(answer)
    check_mujoco()
    if chosen:
        fix = f"{_fix(chosen, errors[0])}, or unset MUJOCO_GL to try each back end"
        raise UserError(f"MUJOCO_GL={chosen} cannot render here ({errors[0]}). {fix}.")
    fix = f"{_fix(backends[0], errors[0])} (no GPU is needed)"
    raise UserError(f"No OpenGL back end can render here ({backends[0]}: {errors[0]}). {fix}.")


def serve(gpu: str, egl_index: int | None = None) -> None:
    """Tells `renderer` that its frames are for training on `gpu`, which is EGL's device number `egl_index`."""
    global training_gpu
    training_gpu = gpu
    if egl_index is not None:
        os.environ["MUJOCO_EGL_DEVICE_ID"] = str(egl_index)
    renderer.cache_clear()


def import_dm_control() -> None:
    """Imports dm_control quietly. It loads a GL library even when nothing is drawn, which can fail."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="glfw")  # no display
            importlib.import_module("dm_control.suite")
            _simulate()
    except (ImportError, RuntimeError, AttributeError, OSError, ValueError):
        renderer()  # says what is wrong, if GL or MuJoCo is the cause
        raise


@functools.cache
def _simulate() -> None:
    from dm_control import mujoco

    mujoco.Physics.from_xml_string("<mujoco/>")


def check_mujoco() -> None:
    """dm_control reads MuJoCo's structures field by field, so each of its versions runs on only a few of MuJoCo's."""
    works, error = _probe("disable", SIMULATE)
    if not (works or error.startswith("ModuleNotFoundError")):
        ours, theirs = map(importlib.metadata.version, ("dm_control", "mujoco"))
        raise UserError(f"dm_control {ours} does not run on MuJoCo {theirs} ({error}). {INSTALL_MUJOCO}")


def _probe(backend: str, program: str) -> tuple[bool, str]:
    """Whether `backend` can draw, and the name of its device or else the error."""
    environ = {**os.environ, "MUJOCO_GL": backend}
    done = subprocess.run([sys.executable, "-c", REPORT + program], env=environ, capture_output=True, text=True)
    if done.returncode < 0:
        return False, f"it crashed: {signal.strsignal(-done.returncode)}"
    last_line = (done.stdout or done.stderr).strip().rpartition("\n")[2]
    return done.returncode == 0, last_line.rstrip(".") or f"exit status {done.returncode}"


def _fix(backend: str, error: str) -> str:
    if backend not in PACKAGES:
        return "Set it to egl, osmesa or glfw"
    if "MUJOCO_EGL_DEVICE_ID" in os.environ and re.search("DEVICE_ID|invalid literal|headless EGL display", error):
        return "Correct or unset MUJOCO_EGL_DEVICE_ID"
    if "PYOPENGL_PLATFORM" in error:
        return "Unset PYOPENGL_PLATFORM"
    if error.startswith("ModuleNotFoundError"):
        return "Install fovea's dependencies again (docs/install.md)"
    return f"Run `apt install {PACKAGES[backend]}`"


def _select(backend: str) -> None:
    os.environ["MUJOCO_GL"] = backend
    loaded = sys.modules.get("dm_control._render")
    if loaded and backend != loaded.BACKEND:  # imported earlier, when it took the first that would import
        importlib.reload(loaded)
    if loaded := sys.modules.get("mujoco.rendering.classic.gl_context"):  # likewise, for `mujoco.Renderer`
        importlib.reload(loaded)
    if backend == "egl" and training_gpu:
        _open_egl_device()


def _open_egl_device() -> None:
    """Moves dm_control and MuJoCo to the device in MUJOCO_EGL_DEVICE_ID."""
    import mujoco.egl
    from dm_control._render.pyopengl import egl_renderer

    # dm_control opens a device when it is imported, which may have been before ours was known.
    earlier = egl_renderer.EGL_DISPLAY
    display = egl_renderer.create_initialized_headless_egl_display()
    if display.address != earlier.address:
        egl_renderer.EGL.eglTerminate(earlier)
    egl_renderer.EGL_DISPLAY = display
    # Gymnasium's environments draw through MuJoCo's own module, which reads the variable as a CUDA number.
    mujoco.egl.EGL_DISPLAY = display


def _warn_of_software(name: str) -> None:
    cost = "A step can then take 55 ms, for which the GPU waits: 1.5 hours in every 100,000 steps"
    fix = "Install the driver's EGL library, and leave MUJOCO_GL unset (docs/install.md)"
    print(f"warning: training is on {training_gpu}, but the CPU draws ({name}). {cost}. {fix}.", file=sys.stderr)
