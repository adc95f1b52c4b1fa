"""Per-sample gradients through each of torch's operators, on torch's own test inputs.

It takes minutes, and importing torch's test helpers changes Hypothesis's profile. So pytest ignores
it unless it is named: `make sweep`.
"""

import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import eachgrad as eg

MOST_CASES, MOST_VALUES = 40, 5000
OPERATORS = [
    op
    for op in op_db
    if op.supports_autograd
    and torch.float64 in op.supported_backward_dtypes("cpu")
    and not op.name.startswith(("sparse", "resize"))
    and op.full_name != "as_strided.partial_views"  # It reads memory beyond its input.
]


def is_differentiable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad and value.layout == torch.strided


def run(op, example, as_weights):
    """The operator's outputs, with its inputs as parameters or as activations."""
    parameters = {}

    def traced(tensor):
        if not is_differentiable(tensor) or tensor.dtype != torch.float64:
            return tensor.detach()
        weight = parameters[str(len(parameters))] = tensor.detach().clone().requires_grad_()
        return weight if as_weights else weight * torch.ones_like(weight)

    given = ((example.input, *example.args), example.kwargs)
    args, kwargs = tree_map_only(torch.Tensor, traced, given)
    return filter(is_differentiable, tree_leaves(op(*args, **kwargs))), parameters


def losses_from(output):
    """Samples take turns along each dimension in turn, in runs of every length that fits."""
    output = output.real + 2 * output.imag if output.is_complex() else output
    for dim, length in enumerate(output.shape if 0 < output.numel() <= MOST_VALUES else ()):
        terms = (output * torch.randn_like(output)).movedim(dim, 0).reshape(length, -1).sum(1)
        for count in range(2, 9):
            for turn in (turn for turn in range(1, 7) if length % (count * turn) == 0):
                yield terms.view(-1, count, turn).sum((0, 2))


def one_at_a_time(losses, parameters):
    tensors = list(parameters.values())
    rows = [
        torch.autograd.grad(n, tensors, retain_graph=True, materialize_grads=True) for n in losses
    ]
    columns = (
        torch.stack([grad.to_dense() for grad in column]) for column in zip(*rows, strict=True)
    )
    return dict(zip(parameters, columns, strict=True))


def cases(op):
    examples = list(op.sample_inputs("cpu", torch.float64, requires_grad=True))
    for example in random.Random(0).sample(examples, len(examples)):
        for as_weights in (False, True):
            outputs, parameters = run(op, example, as_weights)
            for losses in (losses for output in outputs for losses in losses_from(output)):
                try:
                    expected = one_at_a_time(losses, parameters)
                except (NotImplementedError, RuntimeError):
                    continue  # Autograd has no gradient for this example either.
                if all(grads.isfinite().all() for grads in expected.values()):
                    yield example, losses, parameters, expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.full_name)
def test_agrees_with_one_backward_pass_per_loss(op):
    compared = 0
    for example, losses, parameters, expected in cases(op):
        grads = eg.per_sample(losses, parameters, retain_graph=True)
        squares = sum(rows.reshape(len(losses), -1).square().sum(1) for rows in expected.values())
        found, wanted = (grads.stack(), grads.norms()), (expected, squares.sqrt())
        torch.testing.assert_close(found, wanted, msg=example.summary())
        if (compared := compared + 1) == MOST_CASES:
            break
    if not compared:
        pytest.skip("no example has a dimension that samples could share out")
