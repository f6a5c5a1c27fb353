"""A released import path."""

from ..deepspeed.units import *  # noqa: F403
