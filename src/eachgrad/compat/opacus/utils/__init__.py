"""Laid out as in Opacus, so that its import paths carry over."""

__all__: list[str] = []
