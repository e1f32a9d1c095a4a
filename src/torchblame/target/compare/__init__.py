"""Compares compiled calls with eager runs on copies of their inputs, and tells faults from rounding."""

from torchblame.target.compare.checker import EagerChecker

__all__ = ["EagerChecker"]
