"""DOGB in Isaac Sim 6. It has never been run: docs/manipulation.md says what was checked, and against what.

A process has one app and one stage. Each environment keeps its own state and room, and puts them back on the stage when
another has used it. Isaac's modules exist only once the app has started, so they are imported where they are used.
"""

import atexit
import functools
import gc
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from envs import gl
from envs.dogb import scene
from envs.dogb import task as dogb
from envs.errors import UserError

FRANKA = "/Isaac/Robots/FrankaRobotics/FrankaPanda/franka.usd"
FRANKA_VARIANTS = [("Gripper", "AlternateFinger"), ("Mesh", "Performance")]
SUBFRAMES, SUBFRAMES_AFTER_JUMP = 2, 16  # the renderer blends in earlier frames; more passes wash them out
CAPTURE_TRIES = 10  # a new camera may give nothing at first
LAUNCH = {
    "headless": True,
    "multi_gpu": False,
    "width": 128,  # of the viewport, which nothing reads
    "height": 128,
    "renderer": "RealTimePathTracing",
    "anti_aliasing": 4,  # DLSS at full size; the default upscales from a smaller picture
    "fast_shutdown": False,  # the fast one ends the process itself, with status 0
    # Cameras are not to be paced by the simulation's clock, which stands still over a reset.
    "extra_args": ["--/rtx/hydra/supportMultiTickRate=false", "--/rtx/rendering/perSensorTickTlas=false"],
}


def _gpu_options() -> dict[str, int]:
    """A run on cuda:N also draws there."""
    index = (gl.training_gpu or "").partition(":")[2]
    return {"active_gpu": int(index), "physics_gpu": int(index)} if index else {}


@functools.cache
def _app() -> Any:
    """Starts Isaac Sim, which would otherwise take the script's flags for its own and replace its Ctrl-C handler."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    argv, sys.argv = sys.argv, sys.argv[:1]
    try:
        from isaacsim import SimulationApp

        app = SimulationApp(LAUNCH | _gpu_options())
    except (SystemExit, EOFError) as error:  # it exits, at times with status 0, if it cannot or may not start
        raise UserError(
            'Isaac Sim did not start; its own messages are above. On first use, run `python -c "import isaacsim"` '
            "in a terminal to read NVIDIA's licence and decide. Or use dogb_drawer, the same task in MuJoCo."
        ) from error
    finally:
        sys.argv = argv
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
    atexit.register(_quit, app)
    return app


def _quit(app: Any) -> None:
    _world.cache_clear()
    gc.collect()  # the wrappers of prims call into the app as they are freed
    app.close(wait_for_replicator=False)


class _World:
    """The stage and its physics. The timeline never plays, so time passes only in `advance`."""

    def __init__(self) -> None:
        self.app = _app()
        import omni.physx
        import omni.replicator.core as replicator
        from isaacsim.core.experimental.prims import Articulation, RigidPrim
        from isaacsim.core.experimental.utils.stage import add_reference_to_stage, create_new_stage
        from isaacsim.core.simulation_manager import SimulationManager
        from isaacsim.storage.native import get_assets_root_path

        from envs.dogb import isaac_stage as usd

        self.usd, self.replicator, self.manager = usd, replicator, SimulationManager
        self.physx, self.stage = omni.physx.get_physx_interface(), create_new_stage()
        replicator.orchestrator.set_capture_on_play(False)
        try:
            add_reference_to_stage(get_assets_root_path() + FRANKA, usd.ARM, variants=FRANKA_VARIANTS)
        except Exception as error:  # a missing file is a bare Exception
            raise UserError(
                f"Isaac Sim cannot load {FRANKA} ({error}). Connect to the internet, or set ISAACSIM_ASSET_ROOT "
                "to a local copy of NVIDIA's assets: the folder that holds Isaac/ and NVIDIA/."
            ) from error
        usd.build(self.stage)
        self.manager.setup_simulation(dt=1 / (dogb.RATE * dogb.SUBSTEPS), device="cpu")
        self.app.update()
        self.arm, self.cabinet, self.hand = Articulation(usd.ARM), Articulation(usd.CABINET), RigidPrim(usd.HAND)
        self.manager.initialize_physics()
        self.arm.set_link_enabled_gravities([False])
        self.arm.set_dof_armatures([dogb.ARMATURE])
        self.dofs = [self.arm.dof_names.index(name) for name in usd.JOINTS]

        self.user: IsaacDrawer | None = None  # whose state is on the stage
        self.room: scene.Room | None = None
        self.jumped = True  # since the last picture
        self.cameras: dict[int, Any] = {}  # render products, by size
        self.annotators: dict[tuple[str, int], Any] = {}
        self.textures = tempfile.TemporaryDirectory(prefix="fovea-textures-")

    def teleport(self, joints: np.ndarray, speeds: np.ndarray, opening: float, opening_speed: float) -> None:
        self.arm.set_dof_positions(joints[None], dof_indices=self.dofs)
        self.arm.set_dof_velocities(speeds[None], dof_indices=self.dofs)
        self.cabinet.set_dof_positions([opening])
        self.cabinet.set_dof_velocities([opening_speed])
        for body in self.arm, self.cabinet:  # setting a velocity makes it the target too, but damping must brake
            body.set_dof_velocity_targets([0.0])
        self.manager.get_physics_simulation_view().update_articulations_kinematic()  # the links follow the joints
        self.jumped = True

    def advance(self, targets: np.ndarray) -> None:
        self.arm.set_dof_position_targets(targets[None], dof_indices=self.dofs)
        self.manager.step(steps=dogb.SUBSTEPS)

    def read(self) -> dogb.Reading:
        def row(batch: Any) -> np.ndarray:
            return batch.numpy()[0].astype(float)

        joints, speeds = row(self.arm.get_dof_positions())[self.dofs], row(self.arm.get_dof_velocities())[self.dofs]
        opening, opening_speed = row(self.cabinet.get_dof_positions()), row(self.cabinet.get_dof_velocities())
        origin, turn = map(row, self.hand.get_world_poses())
        cross = np.cross(np.eye(3), turn[1:])
        axes = np.eye(3) + 2 * turn[0] * cross + 2 * cross @ cross  # of a unit quaternion, scalar first
        grasp = origin + dogb.GRASP * axes[:, 2]
        return dogb.Reading(joints, speeds, grasp, axes, opening.item(), opening_speed.item())

    def capture(self, kind: str, size: int, room: scene.Room) -> Any:
        """What one of Replicator's annotators sees now, in this room."""
        if room is not self.room:
            self.usd.decorate(self.stage, room, Path(self.textures.name))
            self.room, self.jumped = room, True
        annotator = self._annotator(kind, size)
        self.physx.update_transformations(False, True)  # the renderer reads poses from USD, which a teleport skips
        for _ in range(CAPTURE_TRIES):
            subframes = SUBFRAMES_AFTER_JUMP if self.jumped else SUBFRAMES
            self.replicator.orchestrator.step(rt_subframes=subframes, delta_time=0.0, pause_timeline=False)
            seen = annotator.get_data()
            pixels = seen.get("data") if isinstance(seen, dict) else seen
            if pixels is not None and pixels.size:
                self.jumped = False
                return seen
        raise UserError(
            "Isaac Sim's camera gives no picture. It needs a GPU with ray-tracing cores (an A100 or H100 has none) "
            "and NVIDIA's Vulkan driver. Or use dogb_drawer, the same task in MuJoCo."
        )

    def _annotator(self, kind: str, size: int) -> Any:
        if not self.cameras:
            self.usd.add_camera(self.stage)
        if size not in self.cameras:
            self.cameras[size] = self.replicator.create.render_product(self.usd.CAMERA, resolution=(size, size))
        if (kind, size) not in self.annotators:
            annotator = self.replicator.AnnotatorRegistry.get_annotator(kind)
            annotator.attach(self.cameras[size])
            self.annotators[kind, size] = annotator
        return self.annotators[kind, size]


_world = functools.cache(_World)


class IsaacDrawer(dogb.DrawerTask):
    latest: dogb.Reading
    room: scene.Room

    def __init__(self, mode: str = "train", render_mode: str | None = None, size: int = 128) -> None:
        super().__init__(mode, render_mode, size)
        _world()

    def place(self, joints: np.ndarray) -> None:
        world = _world()
        world.teleport(joints, np.zeros(9), 0.0, 0.0)
        world.user, self.latest = self, world.read()

    def drive(self, targets: np.ndarray) -> None:
        world = self._take_over()
        world.advance(targets)
        self.latest = world.read()

    def sense(self) -> dogb.Reading:
        return self.latest

    def decorate(self, room: scene.Room) -> None:
        self.room = room  # goes on the stage with the next picture

    def render(self) -> Any:
        if not self.render_mode:
            return None
        return self._take_over().capture("rgb", self.size, self.room)[..., :3].copy()

    def segment(self) -> np.ndarray:
        """bool (H, W): the pixels of bodies that can move, according to the simulator."""
        if not self.render_mode:
            raise UserError("Segmenting needs a camera. Make the environment with pixels.")
        world = self._take_over()
        seen = world.capture("instance_id_segmentation", self.size, self.room)
        moving = [int(number) for number, path in seen["info"]["idToLabels"].items() if world.usd.moves(path)]
        return np.isin(seen["data"], moving).reshape(self.size, self.size)

    def close(self) -> None:
        """Leaves the app and the stage to the other environments: a process cannot start Isaac Sim twice."""

    def _take_over(self) -> _World:
        world, own = _world(), self.latest
        if world.user is not self:
            world.teleport(own.joints, own.speeds, own.opening, own.opening_speed)
            world.user = self
        return world
