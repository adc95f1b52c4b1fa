import torch

from tests.memory import peak_bytes


def test_peak_memory_counts_what_is_held_at_once():
    def run():
        held = torch.empty(1000, dtype=torch.uint8)
        for size in (500, 3000, 200):
            torch.empty(size, dtype=torch.uint8)
        return held

    assert peak_bytes(run) == 4000
