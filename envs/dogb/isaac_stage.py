"""DOGB's scene on a USD stage. It needs only `pxr`, which Isaac Sim wants imported after its app has started."""

import hashlib
import math
from pathlib import Path
from typing import Any

import cv2
from pxr import Gf, Sdf, Usd, UsdGeom, UsdLux, UsdPhysics, UsdShade

from envs import files
from envs.dogb import scene
from envs.dogb import task as dogb

ARM, CABINET, CAMERA, FRICTION = "/World/stand/panda", "/World/cabinet", "/World/camera", "/World/friction"
HAND, BASE, DRAWER = f"{ARM}/panda_hand", f"{ARM}/panda_link0", f"{CABINET}/drawer"
JOINTS = [*(f"panda_joint{k}" for k in range(1, 8)), "panda_finger_joint1", "panda_finger_joint2"]
SPAN = 5.0  # metres that the floor and walls reach from their corner
AMBIENT, SUN = 500.0, 1000.0  # light intensities
Types = Sdf.ValueTypeNames


def build(stage: Any) -> None:
    """Everything but the camera, around a Panda that is already referenced at ARM."""
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.z)
    UsdGeom.SetStageMetersPerUnit(stage, 1.0)
    UsdGeom.Xform.Define(stage, "/World")
    friction = UsdPhysics.MaterialAPI.Apply(UsdShade.Material.Define(stage, FRICTION).GetPrim())
    friction.CreateStaticFrictionAttr(1.0)
    friction.CreateDynamicFrictionAttr(1.0)
    _arm(stage)
    _cabinet(stage)
    _room(stage)
    for prim in stage.Traverse():
        if prim.HasAPI(UsdPhysics.ArticulationRootAPI):
            prim.AddAppliedSchema("PhysxArticulationAPI")
            prim.CreateAttribute("physxArticulation:enabledSelfCollisions", Types.Bool, False).Set(False)
            prim.CreateAttribute("physxArticulation:sleepThreshold", Types.Float, False).Set(0.0)  # never asleep


def add_camera(stage: Any) -> None:
    camera = UsdGeom.Camera.Define(stage, CAMERA)
    camera.MakeMatrixXform().Set(_aimed(scene.CAMERA, scene.CAMERA_AIM))
    aperture = 20.0  # only its ratio to the focal length matters
    camera.CreateHorizontalApertureAttr(aperture)
    camera.CreateVerticalApertureAttr(aperture)
    camera.CreateFocalLengthAttr(aperture / 2 / math.tan(math.radians(scene.CAMERA_FOVY / 2)))
    camera.CreateClippingRangeAttr(Gf.Vec2f(0.05, 20))


def decorate(stage: Any, room: scene.Room, folder: Path) -> None:
    """Shows this room. Its textures are files in `folder`, named by content because renderers cache them by name."""
    for name, surface in ("wallpaper", room.wallpaper), ("carpet", room.carpet):
        file = folder / f"{hashlib.sha1(surface.pixels.tobytes()).hexdigest()}.png"
        if not file.exists():
            picture = cv2.cvtColor(surface.pixels, cv2.COLOR_RGB2BGR)
            files.write_bytes(file, cv2.imencode(".png", picture)[1].tobytes())
        UsdShade.Shader.Get(stage, f"/World/{name}/texture").GetInput("file").Set(str(file))
        UsdShade.Shader.Get(stage, f"/World/{name}/surface").GetInput("roughness").Set(1 - 0.9 * surface.gloss)
    for index in range(scene.MAX_FURNITURE):
        cube, shown = UsdGeom.Cube.Get(stage, f"/World/furniture/box{index}"), index < len(room.furniture)
        cube.GetVisibilityAttr().Set(UsdGeom.Tokens.inherited if shown else UsdGeom.Tokens.invisible)
        if shown:
            _shape(cube, room.furniture[index])


def moves(path: str) -> bool:
    """Whether a prim belongs to the drawer, or to the arm above its base."""
    return f"{path}/".startswith((f"{ARM}/", f"{DRAWER}/")) and not f"{path}/".startswith(f"{BASE}/")


def _arm(stage: Any) -> None:
    stand = UsdGeom.Xform.Define(stage, Sdf.Path(ARM).GetParentPath())
    stand.AddTranslateOp().Set(Gf.Vec3d(*scene.ROBOT_BASE))
    stand.AddOrientOp().Set(Gf.Quatf(*scene.ROBOT_TURN))
    joints = {prim.GetName(): prim for prim in Usd.PrimRange(stage.GetPrimAtPath(ARM)) if prim.IsA(UsdPhysics.Joint)}
    for name, stiffness, damping, effort in zip(JOINTS, dogb.STIFFNESS, dogb.DAMPING, dogb.EFFORT, strict=True):
        joint = joints[name]
        for schema in joint.GetPrimTypeInfo().GetAppliedAPISchemas():
            if "Mimic" in schema:  # each finger has its own action, so neither may follow the other
                joint.RemoveAppliedSchema(schema)
        turns = joint.IsA(UsdPhysics.RevoluteJoint)
        unit = math.pi / 180 if turns else 1.0  # USD's angular gains are per degree, and ours per radian
        _drive(joint, "angular" if turns else "linear", unit * stiffness, unit * damping, effort)


def _drive(joint: Any, kind: str, stiffness: float, damping: float, effort: float = math.inf) -> None:
    drive = UsdPhysics.DriveAPI.Apply(joint, kind)
    drive.CreateTypeAttr(UsdPhysics.Tokens.force)
    drive.CreateStiffnessAttr(float(stiffness))
    drive.CreateDampingAttr(float(damping))
    drive.CreateMaxForceAttr(float(effort))


def _cabinet(stage: Any) -> None:
    """An articulation of two links, whose frames are the world's while the drawer is shut."""
    UsdPhysics.ArticulationRootAPI.Apply(UsdGeom.Xform.Define(stage, CABINET).GetPrim())
    frame = f"{CABINET}/frame"
    for path, boxes in (frame, scene.CABINET), (DRAWER, scene.DRAWER):
        UsdPhysics.RigidBodyAPI.Apply(UsdGeom.Xform.Define(stage, path).GetPrim())
        for index, box in enumerate(boxes):
            cube = _cube(stage, f"{path}/box{index}")
            _shape(cube, box)
            _collide(cube.GetPrim())
    UsdPhysics.MassAPI.Apply(stage.GetPrimAtPath(DRAWER)).CreateMassAttr(scene.DRAWER_MASS)
    UsdPhysics.FixedJoint.Define(stage, f"{CABINET}/anchor").CreateBody1Rel().SetTargets([frame])
    slide = UsdPhysics.PrismaticJoint.Define(stage, f"{CABINET}/slide")
    slide.CreateBody0Rel().SetTargets([frame])
    slide.CreateBody1Rel().SetTargets([DRAWER])
    slide.CreateAxisAttr(UsdPhysics.Tokens.x)
    slide.CreateLowerLimitAttr(0.0)
    slide.CreateUpperLimitAttr(scene.DRAWER_TRAVEL)
    _drive(slide.GetPrim(), "linear", 0, scene.DRAWER_DAMPING)


def _room(stage: Any) -> None:
    ground = UsdGeom.Plane.Define(stage, "/World/ground")  # touched, never seen
    ground.CreatePurposeAttr(UsdGeom.Tokens.guide)
    _collide(ground.GetPrim())
    wallpaper, carpet = _material(stage, "/World/wallpaper"), _material(stage, "/World/carpet")
    corner, (x, y, z) = Gf.Vec3f(scene.WALL_X, scene.WALL_Y, 0), (SPAN * Gf.Vec3f.Axis(axis) for axis in range(3))
    _sheet(stage, "/World/floor", corner - y, x, y, carpet)
    _sheet(stage, "/World/back_wall", corner - y, y, z, wallpaper)
    _sheet(stage, "/World/far_wall", corner, x, z, wallpaper)
    UsdGeom.Xform.Define(stage, "/World/furniture")
    for index in range(scene.MAX_FURNITURE):
        _cube(stage, f"/World/furniture/box{index}").CreateVisibilityAttr(UsdGeom.Tokens.invisible)
    UsdLux.DomeLight.Define(stage, "/World/ambient").CreateIntensityAttr(AMBIENT)
    sun = UsdLux.DistantLight.Define(stage, "/World/sun")
    sun.CreateIntensityAttr(SUN)
    sun.MakeMatrixXform().Set(_aimed((0, 0, 0), (-0.5, 0.4, -1)))


def _collide(prim: Any) -> None:
    UsdPhysics.CollisionAPI.Apply(prim)
    material = UsdShade.Material.Get(prim.GetStage(), FRICTION)
    UsdShade.MaterialBindingAPI.Apply(prim).Bind(material, UsdShade.Tokens.weakerThanDescendants, "physics")


def _cube(stage: Any, path: str) -> Any:
    cube = UsdGeom.Cube.Define(stage, path)
    cube.CreateSizeAttr(2.0)  # so that its scale is its half extents
    cube.AddTranslateOp().Set(Gf.Vec3d(0))
    cube.AddScaleOp().Set(Gf.Vec3f(1))
    cube.CreateDisplayColorAttr([Gf.Vec3f(1)])
    return cube


def _shape(cube: Any, box: scene.Box) -> None:
    translate, scale = cube.GetOrderedXformOps()
    translate.Set(Gf.Vec3d(*map(float, box.centre)))
    scale.Set(Gf.Vec3f(*map(float, box.half)))
    cube.GetDisplayColorAttr().Set([Gf.ConvertDisplayToLinear(Gf.Vec3f(*map(float, box.color)))])


def _sheet(stage: Any, path: str, origin: Any, across: Any, up: Any, material: Any) -> None:
    """A textured square of side SPAN that faces `across` × `up`."""
    mesh, corners = UsdGeom.Mesh.Define(stage, path), ((0, 0), (1, 0), (1, 1), (0, 1))
    mesh.CreatePointsAttr([origin + u * across + v * up for u, v in corners])
    mesh.CreateFaceVertexCountsAttr([4])
    mesh.CreateFaceVertexIndicesAttr([0, 1, 2, 3])
    mesh.CreateSubdivisionSchemeAttr(UsdGeom.Tokens.none)
    places = UsdGeom.PrimvarsAPI(mesh).CreatePrimvar("st", Types.TexCoord2fArray, UsdGeom.Tokens.vertex)
    places.Set([Gf.Vec2f(*corner) * (SPAN / scene.TEXTURE_SIDE) for corner in corners])
    UsdShade.MaterialBindingAPI.Apply(mesh.GetPrim()).Bind(material)


def _material(stage: Any, path: str) -> Any:
    """A surface whose texture file and roughness `decorate` fills in."""
    material = UsdShade.Material.Define(stage, path)
    place, texture, surface = (UsdShade.Shader.Define(stage, f"{path}/{n}") for n in ("place", "texture", "surface"))
    place.CreateIdAttr("UsdPrimvarReader_float2")
    place.CreateInput("varname", Types.String).Set("st")
    texture.CreateIdAttr("UsdUVTexture")
    texture.CreateInput("st", Types.Float2).ConnectToSource(place.CreateOutput("result", Types.Float2))
    texture.CreateInput("file", Types.Asset)
    for name, value in ("wrapS", "repeat"), ("wrapT", "repeat"), ("sourceColorSpace", "sRGB"):
        texture.CreateInput(name, Types.Token).Set(value)
    surface.CreateIdAttr("UsdPreviewSurface")
    surface.CreateInput("diffuseColor", Types.Color3f).ConnectToSource(texture.CreateOutput("rgb", Types.Float3))
    surface.CreateInput("roughness", Types.Float).Set(1.0)
    material.CreateSurfaceOutput().ConnectToSource(surface.CreateOutput("surface", Types.Token))
    return material


def _aimed(eye: scene.Vector, aim: scene.Vector) -> Any:
    """The pose of an upright camera or light, which looks along its own -z."""
    return Gf.Matrix4d().SetLookAt(Gf.Vec3d(*eye), Gf.Vec3d(*aim), Gf.Vec3d(0, 0, 1)).GetInverse()
