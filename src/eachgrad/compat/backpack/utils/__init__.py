"""The helpers that BackPACK scripts and users' own extensions call."""

__all__: list[str] = []
