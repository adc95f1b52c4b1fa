"""Curvature of any model: the same backward pass as ``per_sample``, with other cotangents."""

from eachgrad.curvature.blocks import Block
from eachgrad.curvature.gauss_newton import GGN, ggn
from eachgrad.curvature.second_order import Hessian, hessian

__all__ = ["GGN", "Block", "Hessian", "ggn", "hessian"]
