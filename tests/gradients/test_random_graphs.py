"""A short run of the random graphs. `sweep_graphs.py` has the long one."""

import math

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.gradients import random_graphs as graphs


@given(graphs.programs(graphs.WILD, 7), st.integers(0, 10**6))
@example([("sparse", 1), ("sparse", 1)], 446)
@settings(max_examples=150)
def test_any_operation_on_any_dimension(program, seed):
    graphs.check_wild(program, seed)


@given(graphs.programs(graphs.RECORD, 4), graphs.record_sizes, graphs.poisons)
@example([("checkpoint", 0), ("mask", 0)], [0, 1, 1], (2, math.nan))
@settings(max_examples=40)
def test_ragged_records_with_empty_and_poisoned_ones(program, sizes, poison):
    graphs.check_records(program, sizes, poison)


@given(graphs.programs(graphs.RECORD, 4), graphs.record_sizes)
@settings(max_examples=20)
def test_float16_losses_of_every_size(program, sizes):
    graphs.check_float16(program, sizes)
