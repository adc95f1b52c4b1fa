"""Passes through a ``fully_shard`` model, of which each rank may take any number.

FSDP2's own hooks need every rank to run the same layers, and free weights that the engine reads
after the backward pass. So they are set aside: ``gathering`` fetches a weight whenever something
reads it, and in ``exchange`` the ranks agree on each message before it is sent.
"""
