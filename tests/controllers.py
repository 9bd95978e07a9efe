"""Scripted solutions of the manipulation tasks, which act through the action space alone."""

import numpy as np
from numpy.linalg import norm

from envs import panda
from envs.dogb import task as dogb


def towards(offset, top=1.0):
    action = offset / 0.04
    return action / max(1, abs(action).max() / top)


def reach(task):
    return towards((task.goal_place - task.hand)[:2])


def push(task):
    """Circles the cube until it lies between the hand and the goal, then pushes through its centre."""
    to_goal, from_cube = (task.goal_place - task.cube)[:2], (task.hand - task.cube)[:2]
    behind, bearing = np.arctan2(*-to_goal[::-1]), np.arctan2(*from_cube[::-1])
    error = (behind - bearing + np.pi) % (2 * np.pi) - np.pi
    angle, radius = (bearing + np.clip(error, -0.5, 0.5), 0.11) if abs(error) > 0.45 else (behind + 2 * error, 0.03)
    return towards(radius * np.array([np.cos(angle), np.sin(angle)]) - from_cube)


def over_then_down(offset, clearance, tolerance):
    return towards(offset + np.array([0, 0, clearance if norm(offset[:2]) > tolerance else -0.02]), 0.7)


def pegbox(task):
    return over_then_down(task.to_goal(), 0.11, 0.02)


def hammer(task):
    return over_then_down(task.to_nail(), 0.03, 0.015)


def drawer(task):
    """Lines the hand up before the handle, moves in, grips and pulls, by the arm's Jacobian."""
    import mujoco

    now, (model, data) = task.now, kinematics()
    data.qpos[:9] = now.joints
    mujoco.mj_forward(model, data)
    jacobian = np.zeros((6, model.nv))
    mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], model.site("grasp").id)
    turn = np.cross(now.axes[:, 2], (-1, 0, 0)) + np.cross(now.axes[:, 1], (0, 0, np.sign(now.axes[2, 1])))
    move, around = now.to_handle, norm(now.to_handle) < 0.02
    if around and now.joints[7:].sum() < 0.025:
        move = move + np.array([0.05, 0, 0])
    elif not around and norm(move[1:]) + 0.1 * norm(turn) > 0.02:
        move = move + np.array([0.08, 0, 0])
    arm = jacobian[:, :7]
    joints = arm.T @ np.linalg.solve(arm @ arm.T + 1e-3 * np.eye(6), np.concatenate([move, turn / 2])) / dogb.STRIDE[:7]
    return np.append(joints / max(1, abs(joints).max()), [-1, -1] if around else [1, 1])


def kinematics(cache=[]):  # noqa: B006
    """An arm of its own, so that the controller serves either simulator."""
    import mujoco

    if not cache:
        model = panda.scene(f'<worldbody><body quat="0 0 0 1">{panda.ARM}</body></worldbody>').compile()
        cache += [model, mujoco.MjData(model)]
    return cache


CONTROLLERS = {
    "rmdb_reach": reach,
    "rmdb_push": push,
    "rmdb_pegbox": pegbox,
    "rmdb_hammer": hammer,
    "dogb_drawer": drawer,
    "dogb_drawer_isaac": drawer,
}
