"""Pictures, clips, colour tables and pretrained weights: where they lie, and what stands in for them."""

from envs.data.sets import current_source

__all__ = ["current_source"]
