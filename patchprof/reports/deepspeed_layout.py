"""A released import path."""

from ..deepspeed.layout import *  # noqa: F403
