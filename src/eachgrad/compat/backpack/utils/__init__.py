"""The helpers that BackPACK scripts and users' own extensions call."""
