"""Layers that run on the ops, and `convert`, which puts them into a model."""

from .conversion import convert
from .experts import Experts
from .linear import FP8Linear, Linear
from .mlp import GatedMLP

__all__ = ["Experts", "FP8Linear", "GatedMLP", "Linear", "convert"]
