"""BackPACK's modules for plain operations. The engine needs none of them; scripts use them."""

__all__: list[str] = []
