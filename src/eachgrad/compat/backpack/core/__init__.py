"""The one name of BackPACK's core that scripts use."""

__all__: list[str] = []
