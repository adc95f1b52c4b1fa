"""Other libraries' interfaces, as thin adapters."""

__all__: list[str] = []
