"""A released import path."""

from .deepspeed.model_profile import get_model_profile as get_model_profile
