"""The options of ``HBP``."""

from typing import ClassVar

__all__ = ["BackpropStrategy", "ExpectationApproximation", "LossHessianStrategy"]


class LossHessianStrategy:
    EXACT, SAMPLING, SUM = "exact", "sampling", "sum"
    CHOICES: ClassVar = [EXACT, SAMPLING, SUM]


class BackpropStrategy:
    BATCH_AVERAGE, SQRT = "average", "sqrt"
    CHOICES: ClassVar = [BATCH_AVERAGE, SQRT]


class ExpectationApproximation:
    BOTEV_MARTENS, CHEN = "E[J^T E(H) J]", "E(J^T) E(H) E(J)"
    CHOICES: ClassVar = [BOTEV_MARTENS, CHEN]
