"""The curvature matrices that ``HBP`` can approximate."""

from typing import ClassVar

__all__ = ["Curvature"]


class Curvature:
    HESSIAN, GGN, PCH_CLIP, PCH_ABS = "hessian", "ggn", "pch-clip", "pch-abs"
    CHOICES: ClassVar = [HESSIAN, GGN, PCH_CLIP, PCH_ABS]
