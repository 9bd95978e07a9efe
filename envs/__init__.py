"""Tasks, visual modes and image sources: all that fovea's scripts share. It imports no torch."""

from envs import data
from envs.data.overlays import load_pictures
from envs.errors import UserError, blaming
from envs.gl import renderer
from envs.image_set import draw_frames
from envs.making import make_env, renderer_of
from envs.masks import score_mask
from envs.modes import data_fingerprint, data_label
from envs.own.external import check_that_a_child_finds
from envs.own.labelling import Expert, find_segmenter, load_expert
from envs.series import score_table
from envs.tasks import find_task
from envs.vector import Tasks, make_vec_env

__all__ = [
    "Expert",
    "Tasks",
    "UserError",
    "blaming",
    "check_that_a_child_finds",
    "data",
    "data_fingerprint",
    "data_label",
    "draw_frames",
    "find_segmenter",
    "find_task",
    "load_expert",
    "load_pictures",
    "make_env",
    "make_vec_env",
    "renderer",
    "renderer_of",
    "score_mask",
    "score_table",
]
