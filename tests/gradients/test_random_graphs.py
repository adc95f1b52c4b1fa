"""A short run of the random graphs. `sweep_graphs.py` has the long one."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gradients import random_graphs as graphs


@given(graphs.programs(graphs.WILD, 7), st.integers(0, 10**6))
@settings(max_examples=150)
def test_any_operation_on_any_dimension(program, seed):
    graphs.check_wild(program, seed)


@given(graphs.programs(graphs.RECORD, 4), graphs.record_sizes, graphs.poisons)
@settings(max_examples=40)
def test_ragged_records_with_empty_and_poisoned_ones(program, sizes, poison):
    graphs.check_records(program, sizes, poison)


@given(graphs.programs(graphs.RECORD, 4), graphs.record_sizes)
@settings(max_examples=20)
def test_float16_losses_of_every_size(program, sizes):
    graphs.check_float16(program, sizes)
