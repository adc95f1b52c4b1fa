"""Products with Jacobians, Hessians and Gauss-Newton matrices. They need no ``extend``."""

__all__: list[str] = []
