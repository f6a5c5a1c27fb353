"""The path at which an earlier release documented `Plan`."""

from .result import Plan

__all__ = ["Plan"]
