"""Where BackPACK is wrong or stops: against each sample alone, and explicit Jacobians."""

import copy
import gc
import io
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eachgrad as eg
from eachgrad import releases
from eachgrad.compat.backpack import backpack, disable, extend, extensions, memory_cleanup
from eachgrad.compat.backpack.custom_module.branching import Parallel, SumModule
from eachgrad.compat.backpack.hessianfree.hvp import hessian_vector_product
from eachgrad.compat.backpack.utils import conv
from eachgrad.curvature import memory
from tests.compat.backpack_problems import attribute, doubles
from tests.curvature.oracle import ExplicitGGN, few_logits, hessian
from tests.gradients.battery import assert_close, joined, losses_of, one_pass_per_loss
from tests.zoo import CASES, MIXING, trainable

close = torch.testing.assert_close


def assert_gradients(model, losses):
    expected = one_pass_per_loss(losses, trainable(model))
    with backpack(extensions.BatchGrad()):
        losses.sum().backward()
    close(attribute(model, "grad_batch"), expected)
    close(attribute(model, "grad"), {name: rows.sum(0) for name, rows in expected.items()})


@pytest.mark.filterwarnings("ignore:.*transposed convolution", "ignore:.*depend on the others")
@pytest.mark.parametrize("name", [*CASES, *MIXING])
def test_every_model(name):
    case = (CASES | MIXING)[name]()
    model = extend(case.model, use_converter=True)
    logits, labels, criterion = few_logits(case)
    used = {name: p for name, p in trainable(model).items() if "spare" not in name}
    truth = ExplicitGGN(logits, labels, criterion, used)
    expected = one_pass_per_loss(F.cross_entropy(logits, labels, reduction="none") / 5, used)
    wanted = extensions.BatchGrad(), extensions.BatchDiagGGNExact(), extensions.KFAC()
    with backpack(*wanted, extensions.GGNMP()):
        extend(criterion)(logits, labels).backward()
    close(attribute(model, "grad_batch"), expected)
    assert_close(joined(attribute(model, "diag_ggn_exact_batch"), 1), truth.diagonals(), 1e-9)
    for key, factors in attribute(model, "kfac").items():
        assert torch.tensor([len(factor) for factor in factors]).prod() == used[key].numel()
    key, parameter = next(iter(used.items()))
    v = doubles(1, *parameter.shape)
    close(parameter.ggnmp(v).flatten(), truth.block(key) @ v.flatten())


def group_norm_network():
    layers = [nn.Conv2d(2, 4, 2, padding="same", padding_mode="circular", groups=2)]
    layers += [nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(), nn.Linear(24, 3), nn.ELU(inplace=True)]
    return extend(nn.Sequential(*layers, nn.Linear(3, 3)).double())


def test_group_norm_with_a_weighted_rescaled_loss_and_weight_decay():
    model, labels = group_norm_network(), torch.tensor([0, -100, 2, 1])
    criterion = extend(nn.CrossEntropyLoss(doubles(3).abs(), label_smoothing=0.1))
    loss = 3 * criterion(outputs := model(doubles(4, 2, 2, 3)), labels)
    truth = ExplicitGGN(outputs, labels, lambda x, y: 3 * criterion(x, y), trainable(model))
    matrix = hessian(loss, trainable(model))
    with backpack(
        extensions.DiagGGNExact(), extensions.DiagHessian(), extensions.KFLR(), extensions.HMP()
    ):
        (loss + model[0].weight.square().sum()).backward()
    model(doubles(4, 2, 2, 3))  # Closures outlive later passes.
    close(joined(attribute(model, "diag_ggn_exact")), truth.diagonals().sum(0))
    close(joined(attribute(model, "diag_h")), matrix.diag())
    close(model[1].weight.kflr, [truth.block("1.weight")])
    close(
        model[0].weight.hmp(torch.eye(16).view(16, 4, 1, 2, 2).double()).flatten(1),
        matrix[:16, :16],
    )


def test_kfra_of_one_sample_is_kflr_for_any_module():
    model = group_norm_network()
    with backpack(extensions.KFRA(), extensions.KFLR()):
        extend(nn.BCEWithLogitsLoss())(model(doubles(1, 2, 2, 3)), doubles(1, 3)).backward()
    assert model[0].weight.kflr[0].any()
    close(attribute(model, "kfra"), attribute(model, "kflr"))


def test_chens_expectation_takes_the_mean_input():
    model, x = extend(nn.Linear(3, 2).double()), doubles(4, 3)
    with backpack(extensions.HBP("pch-abs", "exact", "sqrt", "E(J^T) E(H) E(J)")):
        extend(nn.MSELoss())(model(x), doubles(4, 2)).backward()
    close(model.weight.hbp, [torch.eye(2).double(), x.mean(0).outer(x.mean(0))])


class Tagger(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.rnn, self.head, self.finish = nn.GRU(2, 3, 2), nn.Linear(3, 3), finish

    def forward(self, time_first):
        return self.finish(self.head(self.rnn(time_first)[0]))


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize("folded", [False, True])
def test_time_first_outputs(steps, folded):
    model = extend(Tagger(lambda x: x.flatten(0, 1) if folded else x).double())
    outputs, labels = model(doubles(steps, 3, 2)).view(steps, 3, 3), torch.randint(3, (steps, 3))
    truth = ExplicitGGN(outputs.permute(1, 2, 0), labels.T, F.cross_entropy, trainable(model))
    with backpack(extensions.BatchDiagGGNExact()):
        loss = extend(nn.CrossEntropyLoss())(outputs.view(-1, 3), labels.flatten())
        torch.autograd.grad(loss, model.rnn.weight_ih_l0, retain_graph=True)
    assert_close(joined(attribute(model, "diag_ggn_exact_batch"), 1), truth.diagonals(), 1e-9)
    assert_gradients(model, outputs.sin().sum((0, 2)))


def test_a_bare_recurrent_layer_with_both_outputs():
    rnn = extend(nn.LSTM(2, 3, 2, bidirectional=True).double())
    sequence, (_, cells) = rnn(doubles(3, 4, 2))
    assert_gradients(rnn, sequence.sum((0, 2)) * cells.sum((0, 2)))


@pytest.mark.parametrize("fold", ["in the model", "in a view", "in a copy"])
def test_folded_tokens_are_not_samples(fold):
    first = nn.Flatten(0, 1) if fold == "in the model" else nn.Identity()
    model = extend(nn.Sequential(first, nn.Linear(2, 3)).double())
    outputs, labels = model(doubles(4, 2, 2)).view(4, 2, 3), torch.randint(3, (4, 2))
    truth = ExplicitGGN(outputs.mT, labels, F.cross_entropy, trainable(model))
    pair = (outputs.transpose(0, 1), labels.T) if fold == "in a copy" else (outputs, labels)
    with backpack(extensions.BatchDiagGGNExact(), extensions.BatchL2Grad()):
        extend(nn.CrossEntropyLoss())(*(part.flatten(0, 1) for part in pair)).backward()
    close(joined(attribute(model, "diag_ggn_exact_batch"), 1), truth.diagonals())
    assert model[1].weight.batch_l2.shape == (4,)


def test_a_selection_of_tokens_has_a_sum_but_no_samples():
    model, criterion = extend(nn.Linear(2, 3).double()), extend(nn.CrossEntropyLoss())
    outputs, labels = model(doubles(2, 3, 2)), torch.tensor([[0, 1, 2], [1, -100, -100]])
    truth = ExplicitGGN(outputs.mT, labels, F.cross_entropy, trainable(model))
    loss = criterion(outputs[labels >= 0], labels[labels >= 0])
    with pytest.raises(eg.InvalidArgument, match="ignore_index"), backpack(extensions.SqrtGGNMC()):
        loss.backward()
    assert model.weight.grad is None
    with backpack(extensions.DiagGGNExact()):
        loss.backward()
    close(joined(attribute(model, "diag_ggn_exact")), truth.diagonals().sum(0))


def test_layers_extended_one_by_one_with_a_loss_on_features():
    layers = nn.ModuleList(extend(nn.Linear(3, 3).double()) for _ in range(2))
    features = layers[0](doubles(4, 2, 3))
    outputs = layers[1](layers[0](features.tanh())).relu_()
    assert_gradients(layers, outputs.sum((1, 2)) + features.square().sum((1, 2)))


def test_a_backward_pass_in_two_stages():
    model, x = extend(nn.Linear(3, 1).double()), doubles(4, 3)
    (arriving,) = torch.autograd.grad((outputs := model(x)).square().sum(), outputs)
    with backpack(extensions.BatchGrad()):
        outputs.backward(arriving)
    close(model.weight.grad_batch[:, 0], arriving * x)


def test_each_graph_stands_alone():
    model = extend(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)).double())
    first, second = model(doubles(4, 3))[:, 0], model(doubles(2, 3))[:, 0]
    with pytest.raises(eg.InvalidArgument, match="2 and with 4"), backpack(extensions.Variance()):
        (first.sum() + second.sum()).backward()
    assert_gradients(model, first)
    model.zero_grad()
    assert_gradients(model, second)


class Huber(nn.Module):
    def forward(self, targets, *, outputs):
        return F.huber_loss(outputs, targets)


@pytest.mark.parametrize("kind", ["two losses", "weights per sample", "home-made"])
def test_other_ways_to_write_a_loss(kind):
    mse, each, huber = extend(nn.MSELoss()), extend(nn.MSELoss(reduction="none")), extend(Huber())
    criterion = {
        "two losses": lambda x, y: mse(x, y) + 0.5 * mse(x[:, :1], target=y[:, :1]),
        "weights per sample": lambda x, y: (each(x, y) * y.abs()).mean(),
        "home-made": lambda x, y: huber(y, outputs=x),
    }[kind]
    model, targets = extend(nn.Linear(3, 2).double()), doubles(4, 2)
    truth = ExplicitGGN(outputs := model(doubles(4, 3)), targets, criterion, trainable(model))
    with backpack(extensions.SqrtGGNExact(), extensions.BatchDiagHessian(), extensions.KFLR()):
        if releases.HIDES_BACKWARD:
            with pytest.raises(eg.EachgradError, match=r"Call loss\.backward"):
                torch.autograd.backward([criterion(outputs, targets)])
            criterion(outputs, targets).backward()
        else:
            torch.autograd.backward([criterion(outputs, targets)])
    close(joined(attribute(model, "sqrt_ggn_exact"), 2).square().sum(0), truth.diagonals())
    close(joined(attribute(model, "diag_h_batch"), 1), truth.diagonals())
    close(model.weight.kflr[0], truth.block("bias"))


def test_blocks_nest_and_keep_to_their_thread():
    model, other = extend(extend(nn.Linear(3, 2))), extend(nn.Linear(3, 2))
    model.bias.requires_grad_(False)
    with backpack(extensions.Variance()):
        with backpack(extensions.BatchL2Grad()):
            model(torch.randn(4, 3)).backward(torch.randn(4, 2))
        assert vars(model.weight).keys() == {"batch_l2"}
        with disable():
            unrecorded = other(torch.randn(4, 3))
        assert not hasattr(other, "input0")
        unrecorded.sum().backward()
        thread = threading.Thread(target=lambda: other(torch.randn(4, 3)).sum().backward())
        thread.start()
        thread.join()
        model(torch.randn(4, 3)).sum().backward()
    model.zero_grad()
    assert vars(model.weight).keys() == {"batch_l2", "variance"}
    assert vars(model.bias) == vars(other.weight) == {}


@pytest.mark.parametrize("wanted", [None, [], [extensions.KFAC(), extensions.Variance()]])
def test_activations_go_with_the_graph(wanted):
    model, x = (
        extend(nn.Sequential(nn.Identity(), nn.Linear(3, 3), nn.Identity(), nn.Tanh())),
        torch.randn(4, 3),
    )
    gc.disable()
    try:
        model(x)
        evaluated = weakref.ref(model[3].input0.untyped_storage())
        loss = extend(nn.MSELoss())(model(x), x)
        trained = weakref.ref(model[3].input0.untyped_storage())
        assert evaluated() is None
        if wanted is None:
            loss.backward()
        else:
            with backpack(*wanted):
                loss.backward()
        assert trained() is None
    finally:
        gc.enable()


def test_an_extended_model_is_still_a_model():
    case = CASES["mlp"]()
    model = extend(case.model)
    expected = eg.per_sample(losses_of(case), model).stack()
    torch.save(model, io.BytesIO())
    case.model = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="shapes"):
        case.model(doubles(2, 7))
    torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(case.inputs[0])
    assert_gradients(case.model, losses_of(case))
    close(attribute(case.model, "grad_batch"), expected)


def test_a_transformers_model_with_its_own_loss_and_its_own_output_attribute():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 3}
    config = BertConfig(vocab_size=5, num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = extend(BertForSequenceClassification(config).double())
    batch = {"input_ids": torch.randint(5, (3, 3)), "labels": torch.arange(3) % 2}
    model(**batch)
    result = model(**batch)
    losses = F.cross_entropy(result.logits, batch["labels"], reduction="none") / 3
    expected = one_pass_per_loss(losses, trainable(model))
    with backpack(extensions.BatchGrad()):
        result.loss.backward()
    close(attribute(model, "grad_batch"), expected)


class Caching(nn.Sequential):
    def forward(self, x, cache):
        cache.hidden = super().forward(x)
        return cache.hidden


def test_a_cache_of_activations_does_not_keep_its_graph_for_good():
    model, cache = extend(Caching(nn.Linear(3, 3))), types.SimpleNamespace()
    alive = weakref.ref(model(torch.randn(2, 3), cache).untyped_storage())
    del cache
    model.apply(memory_cleanup)
    assert alive() is None


def test_a_frozen_model_gets_nothing():
    model, x = extend(nn.Linear(3, 3).requires_grad_(False)), torch.randn(2, 3, requires_grad=True)
    with backpack(extensions.KFAC(), extensions.BatchGrad()):
        model(x).sum().backward()
    assert x.grad.any()
    assert vars(model.weight) == {}


def test_gradients_too_large_for_memory_are_refused_first(monkeypatch):
    model = extend(nn.Linear(30, 30))
    monkeypatch.setattr(memory, "capacity", lambda device: 5000)
    with pytest.raises(eg.EachgradError, match="subsampling"), backpack(extensions.BatchGrad()):
        model(torch.randn(2, 30)).sum().backward()
    assert model.weight.grad is None


def test_warns_of_training_mode_batch_norm():
    model = extend(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double())
    with pytest.warns(UserWarning, match="depend on the others"):
        assert_gradients(model, model(doubles(4, 3)).sin().sum(1))


def test_hessianfree_is_right_under_weight_norm():
    layer, x = (
        nn.utils.parametrizations.weight_norm(nn.Linear(3, 2, bias=False).double()),
        doubles(4, 3),
    )
    g, v = parameters = list(layer.parameters())
    matrix = hessian((x @ (g * v / v.norm(dim=1, keepdim=True)).T).sin().sum(), trainable(layer))
    product = hessian_vector_product(layer(x).sin().sum(), parameters, [g, v])
    close(joined(dict(enumerate(product))), matrix @ joined(trainable(layer)))


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect"])
@pytest.mark.parametrize("padding", ["same", "valid", (2, 1)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_unfolding_follows_the_padding(mode, padding):
    module, x = (
        nn.Conv2d(2, 3, (2, 3), padding=padding, padding_mode=mode, bias=False),
        torch.randn(2, 2, 4, 5),
    )
    close(module.weight.flatten(1) @ conv.unfold_input(module, x), module(x).flatten(2))


MSE = nn.MSELoss


@pytest.mark.parametrize(
    ("extension", "loss", "message"),
    [
        (extensions.KFAC(), lambda y: F.mse_loss(y, y.detach()), "no extended one"),
        (extensions.KFAC(), lambda y: -extend(MSE())(y, y.detach()), "not convex"),
        (extensions.KFAC(), lambda y: extend(MSE())(y, y.flip(0)), "Detach the targets"),
        (extensions.KFRA(), lambda y: extend(MSE())(y, y.detach()), "joins several branches"),
        (extensions.KFRA(), lambda y: extend(MSE())(y.sin(), y.detach()), "comes from no module"),
        (
            extensions.HBP("hessian", "exact", "sqrt", "E(J^T) E(H) E(J)"),
            lambda y: extend(MSE())(y, y.detach()),
            "piecewise linear",
        ),
        (extensions.BatchGrad([4]), torch.sum, "into the 4 samples"),
        (extensions.BatchGrad(), lambda y: y, "Reduce it to one value"),
    ],
)
def test_a_refusal_leaves_the_gradients_and_the_graph(extension, loss, message):
    model = extend(nn.Sequential(nn.Linear(3, 3), Parallel(nn.Tanh(), nn.Linear(3, 3))))
    total = loss(model(torch.randn(4, 3)))
    with pytest.raises(eg.InvalidArgument, match=message), backpack(extension):
        total.backward()
    assert model[0].weight.grad is None
    total.sum().backward()


def test_pchmp_takes_only_element_wise_curvature():
    loss = extend(MSE())(group_norm_network()(doubles(2, 2, 2, 3)), doubles(2, 3))
    with pytest.raises(ValueError, match="GroupNorm is neither"), backpack(extensions.PCHMP()):
        loss.backward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: backpack(extensions.BatchGrad), "instances of"),
        (lambda: extend(F.mse_loss), "torch.nn.Module"),
        (lambda: extensions.KFAC(0), "1 or more"),
        (lambda: extensions.PCHMP(modify="square"), "'clip' or 'abs'"),
        (lambda: extensions.HBP("ggn", "sum", "sqrt", "E(J^T) E(H) E(J)"), "cannot backpropagate"),
        (lambda: extensions.HBP("fisher", "sum", "average", ""), "'fisher'"),
        (lambda: SumModule()(torch.ones(2), torch.ones(1)), "one shape"),
        (lambda: conv.get_conv_module(4), "1 to 3"),
        (lambda: conv.unfold_input(nn.Conv2d(1, 1, 1), torch.ones(1, 2, 2)), "batch dimension"),
    ],
)
def test_bad_arguments(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
