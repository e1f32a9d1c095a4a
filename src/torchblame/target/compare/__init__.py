"""Compares compiled calls with eager runs on copies of their inputs, and tells faults from rounding."""

from torchblame.target.compare.checker import Checker

__all__ = ["Checker"]
