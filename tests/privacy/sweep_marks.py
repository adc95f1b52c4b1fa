"""Marks through each of torch's operators, and their gradients, on torch's own test inputs.

Like the sweep of per-sample gradients, it runs only when it is named: `make sweep`.
"""

import itertools
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.privacy.dependence import compare_with_definition

MOST_CASES, MOST_VALUES = 24, 2000
OPERATORS = [
    op
    for op in op_db
    if torch.float64 in op.supported_dtypes("cpu")
    and not op.name.startswith(("sparse", "resize", "to_sparse", "as_strided"))
    and "empty" not in op.name
    # The oracle's NaN makes it corrupt memory. The marks meet it as linalg.eig, which refuses NaN.
    and op.name != "linalg.eigvals"
]


def is_data(value):
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and value.dtype == torch.float64 and 0 < value.numel() <= MOST_VALUES


def functions_of_one_argument(op, example):
    values, structure = tree_flatten(((example.input, *example.args), example.kwargs))
    for place in (place for place, value in enumerate(values) if is_data(value)):

        def forward(x, place=place):
            copies = [v.clone() if isinstance(v, torch.Tensor) else v for v in values]
            args, kwargs = tree_unflatten([*copies[:place], x, *copies[place + 1 :]], structure)
            return op(*args, **kwargs)

        def backward(x, forward=forward):
            x = x.detach().requires_grad_()
            output = tree_leaves(forward(x))[0]
            return torch.autograd.grad(output, x, output.detach().cos())

        for function in (forward, backward):
            yield function, values[place]


def cases(op):
    examples = list(op.sample_inputs("cpu", torch.float64))
    for example in random.Random(0).sample(examples, len(examples)):
        for function, x in functions_of_one_argument(op, example):
            try:
                function(x.clone())
            except Exception:  # It has no gradient, or none for this argument.
                continue
            for dim in (dim for dim, length in enumerate(x.shape) if 2 <= length <= 8):
                yield example, function, x, dim


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.full_name)
def test_no_dependence_is_missed(op):
    counts = []
    for example, function, x, dim in itertools.islice(cases(op), MOST_CASES):
        counts.append(compare_with_definition(function, x, dim)[0])
        assert not counts[-1], f"{function.__name__}, dimension {dim} of {example.summary()}"
    if 0 not in counts:
        pytest.skip("no example has records that can be followed")
