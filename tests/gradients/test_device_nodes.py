"""The nodes that only CUDA and MPS make, on stand-in kernels, against the CPU's own layers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from tests.gradients.battery import (
    assert_close,
    assert_exact,
    assert_losses_exact,
    first_samples,
    in_dtype,
    joined,
    losses_of,
    one_pass_per_loss,
)
from tests.gradients.device_nodes import like_cuda, like_mps
from tests.gradients.recurrent_models import KINDS, STEPS, assert_fast, cell_case, layer_case
from tests.graph.test_derivations import Operands, every_layout
from tests.zoo import CASES, oracle, trainable
from tests.zoo.cases import N, floats

CUDNN = "CudnnRnnBackward0"
DEEP = {"num_layers": 2, "bidirectional": True}


def assert_fast_and_exact(case, device_nodes, node):
    expected = oracle(case)
    with device_nodes:
        losses = losses_of(case)
        assert_fast(losses, case.model, node)
        assert_exact(eg.per_sample(losses, case.model), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("packing", [None, "sorted", "unsorted"])
def test_cudnn_layers(kind, packing):
    assert_fast_and_exact(layer_case(kind, packing, **DEEP), like_cuda(), CUDNN)


@given(
    kind=st.sampled_from(list(KINDS)),
    packing=st.sampled_from([None, "sorted", "unsorted"]),
    lengths=st.lists(st.integers(1, STEPS), min_size=N, max_size=N),
    used=st.sets(st.integers(0, 2), min_size=1),
    count=st.sampled_from([N, 2, 1]),
    options=st.fixed_dictionaries(
        {name: st.booleans() for name in ("bias", "bidirectional", "batch_first", "learns_start")}
        | {"num_layers": st.integers(1, 3)}
    ),
)
def test_any_cudnn_layer(kind, packing, lengths, used, count, options):
    case = first_samples(layer_case(kind, packing, lengths, sorted(used), **options), count)
    assert_fast_and_exact(case, like_cuda(), CUDNN)


@pytest.mark.parametrize("kind", ["gru", "projected"])
def test_weights_stay_factored_through_the_flat_buffer_of_autocast(kind):
    assert_fast_and_exact(layer_case(kind, **DEEP), like_cuda(torch.float64), CUDNN)


def test_cudnn_in_half_precision_gives_float32():
    case = layer_case("lstm", "unsorted", **DEEP)
    single = in_dtype(case, torch.float32)
    with like_cuda(torch.float16):
        stack = eg.per_sample(losses_of(single), single.model).stack()
    assert {grads.dtype for grads in stack.values()} == {torch.float32}
    assert_close(joined(stack, 1), joined(oracle(case), 1), 5e-3)


@pytest.mark.parametrize("packing", [None, "unsorted"])
def test_dropout_between_layers_takes_the_generic_path_and_no_probe(packing):
    case = layer_case("lstm", packing, num_layers=2, dropout=0.5)
    with like_cuda():
        losses = losses_of(case)
        found = eg.explain(losses, case.model)
        assert (found.parameters["rnn.weight_ih_l0"].form, found.probed) == ("generic", ())
        assert_losses_exact(losses, case.model)


def test_dropout_in_eval_mode_keeps_the_rule():
    """cuDNN has no backward pass in eval mode, but with nothing to train below, none is run."""
    case = layer_case("gru", learns_start=False, num_layers=2, dropout=0.5)
    case.model.eval().embed.requires_grad_(False)
    assert_fast_and_exact(case, like_cuda(), CUDNN)


@pytest.mark.parametrize("packing", [None, "unsorted"])
def test_a_nan_stays_with_its_sample(packing):
    case = layer_case("projected", packing, **DEEP)
    expected = joined(oracle(case), 1)
    case.inputs[0][1, 0, 0] = torch.nan
    with like_cuda():
        found = joined(eg.per_sample(losses_of(case), case.model).stack(), 1)
    assert found[1].isnan().any()
    assert_close(found[[0, 2, 3, 4]], expected[[0, 2, 3, 4]], 1e-9)


def test_a_state_that_would_overflow_in_the_padding():
    rnn = nn.RNN(1, 1, 2, nonlinearity="relu", bias=False).double()
    for parameter in rnn.parameters():
        nn.init.constant_(parameter, 1e30)
    x = torch.ones(12, 2, 1).double() * torch.tensor([-1.0, 1.0])[:, None]
    with like_cuda():
        assert_losses_exact(rnn(pack_padded_sequence(x, [12, 1]))[1].sum((0, 2)), rnn)


@pytest.mark.parametrize("packed", [False, True])
def test_a_sample_of_several_sequences(packed):
    gru, x = KINDS["gru"](**DEEP).double(), torch.randn(4, 2 * N, 3).double()
    x = pack_padded_sequence(x, [1, 4, 2, 2, 3, 1, 4, 4, 2, 3], False, False) if packed else x
    with like_cuda():
        losses = gru(x)[1].view(4, N, -1).sin().sum((0, 2))
        assert_fast(losses, gru, CUDNN)
        assert_losses_exact(losses, gru)


def test_a_call_for_each_sample_of_which_one_step_is_used():
    lstm, x = KINDS["lstm"](**DEEP).double(), floats(4, 4, 3)
    with like_cuda():
        losses = torch.stack([lstm(sequences)[0][2].sin().sum() for sequences in x])
        assert_fast(losses, lstm, CUDNN)
        assert_losses_exact(losses, lstm)


def test_samples_that_share_a_sequence_take_the_generic_path():
    lstm, x = KINDS["lstm"]().double(), floats(N, 3)
    with like_cuda():
        padded, (last, _) = lstm(x)
        packed = lstm(pack_padded_sequence(x, [2, 1, 1, 1, 1]))[0].data
        by_step, crossed = padded.sum((1, 2)), padded.sum((0, 2)) + last[0].roll(1, 0).sum(1)
        for losses in (by_step, crossed, packed.sum(1)):
            assert eg.explain(losses, lstm).parameters["weight_hh_l0"].form == "generic"
            expected = one_pass_per_loss(losses, trainable(lstm))
            assert_exact(eg.per_sample(losses, lstm, retain_graph=True), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_curvature_through_cudnn(kind):
    case = layer_case(kind, used=(1, 2), **DEEP)
    problem = case.model(*case.inputs), case.targets, nn.MSELoss()
    expected = joined(eg.ggn(*problem, case.model).diagonal())
    with like_cuda():
        found = eg.ggn(case.model(*case.inputs), *problem[1:], case.model).diagonal()
    assert_close(joined(found), expected, 1e-9)


def test_cudnn_in_a_checkpoint():
    case = layer_case("lstm", "unsorted", **DEEP)
    expected = oracle(case)
    with like_cuda():
        outputs = checkpoint(case.model, *case.inputs, use_reentrant=False)
        assert_exact(eg.per_sample(case.losses(outputs, case.targets), case.model), expected)


@pytest.mark.parametrize(
    ("kind", "used", "node"),
    [
        (nn.LSTMCell, 0, "ThnnFusedLstmCellBackward0"),
        (nn.LSTMCell, 1, "ThnnFusedLstmCellBackward0"),
        (nn.GRUCell, 0, "ThnnFusedGruCellBackward0"),
    ],
)
@pytest.mark.parametrize("count", [1, N])
def test_fused_cells(kind, used, node, count):
    assert_fast_and_exact(first_samples(cell_case(kind, used), count), like_cuda(), node)


@pytest.mark.parametrize("name", ["mlp", "vit", "mha_sequence_first", "tied_embedding"])
def test_models_with_the_linear_of_mps(name):
    assert_fast_and_exact(CASES[name](), like_mps(), "LinearBackward0")


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 3), (3, 3), (3,)],
        [(3, 6, 3), (6, 3), (6,)],
        [(3, 3, 3), (3, 3)],
        [(3,), (3, 3), (3,)],
        [(3, 3, 3), (3,), ()],
    ],
    ids=str,
)
@pytest.mark.parametrize("are_parameters", [False, True], ids=["activations", "parameters"])
def test_the_linear_of_mps_in_every_layout(shapes, are_parameters):
    operands = Operands(are_parameters)
    with like_mps():
        result = F.linear(*(operands(*shape) for shape in shapes))
        assert result.grad_fn.name() == "LinearBackward0"
        for losses in [*every_layout(result), result.sin().sum()[None]]:
            assert eg.explain(losses, operands.parameters).probed == ()
            expected = one_pass_per_loss(losses, operands.parameters)
            assert_exact(eg.per_sample(losses, operands.parameters, retain_graph=True), expected)


def test_the_stand_ins_leave_nothing_behind():
    with like_cuda(), like_mps():
        pass
    x = torch.ones(2, 3)
    assert nn.Linear(3, 3)(x).grad_fn.name() == "AddmmBackward0"
    assert nn.GRUCell(3, 3)(x).grad_fn.name() == "AddBackward0"
    assert nn.GRU(3, 3)(x[None])[0].grad_fn.name() == "StackBackward0"
