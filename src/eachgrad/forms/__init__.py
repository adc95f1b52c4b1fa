"""Internal."""

__all__: list[str] = []
