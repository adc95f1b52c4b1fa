"""Opacus's usual loop, with only the imports changed."""

import copy
import dataclasses
import weakref

import opacus
import pytest
import torch
import torch.nn.functional as F
from opacus.schedulers import ExponentialNoise
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, StackDataset, TensorDataset, WeightedRandomSampler

from eachgrad import EachgradError, InvalidArgument, SamplesInteract
from eachgrad.compat.opacus import BatchMemoryManager, ModuleValidator, PrivacyEngine
from tests.privacy.helpers import clipped, gradient_rows, movement, small_case, trainer_for, weights
from tests.privacy.opacus_loop import Loop, expected_sum, spent
from tests.zoo import CASES, MIXING

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clipping": "per_layer", "max_grad_norm": [0.1, 0.2, 0.3, 9.0]},
        {"loss_reduction": "sum"},
    ],
)
def test_noiseless_updates_agree_with_opacus(options):
    def train(engine):
        loop = Loop(engine=engine, **options)
        loop.optimizer.param_groups[0]["lr"] = 0.05
        scale = 12 if "loss_reduction" in options else 1
        for _ in range(3):
            loop.epoch(loss=lambda batch: scale * loop.loss(batch))
        return weights(loop.model)

    assert_close(train(PrivacyEngine()), train(opacus.PrivacyEngine()), atol=1e-5, rtol=0)


def test_the_trainer_agrees_with_opacus():
    case = small_case()
    theirs = Loop(engine=opacus.PrivacyEngine()).moved()
    assert_close(movement(case.model, trainer_for(case).step), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["lstm", "mha_sequence_first", "batch_norm_eval", "tied_embedding", "modconv_fused"]
)
def test_models_that_opacus_refuses_or_gets_wrong(name):
    expected = expected_sum(CASES[name]())
    assert_close(Loop(CASES[name]()).moved(), expected)


@pytest.mark.parametrize("piece", [1, 5])
def test_pieces_make_one_counted_step(piece):
    loop = Loop()
    options = {"data_loader": loop.loader, "optimizer": loop.optimizer}
    with BatchMemoryManager(max_physical_batch_size=piece, **options) as pieces:
        loop.epoch([next(iter(pieces))])  # A batch left half done must leave no trace.
        assert max(len(x) for x, _ in pieces) <= piece
        assert_close(loop.moved(loader=pieces), expected_sum(small_case()))
    assert len(loop.engine.accountant) == 1


def test_ghost_mode_and_unwrapped_models_give_the_same_update():
    expected = expected_sum(small_case())
    ghost = Loop(grad_sample_mode="ghost", criterion=nn.MSELoss())
    assert_close(ghost.moved(loss=lambda b: ghost.criterion[0](ghost.model(b[0]), b[1])), expected)
    bare = Loop(wrap_model=False)
    hooks, bare.model = bare.model, bare.case.model
    assert_close(bare.moved(), expected)
    hooks.cleanup()
    assert gradient_rows(bare.case).any()


def test_sequence_first_outputs():
    case = CASES["mlp"]()
    case.model, case.inputs = nn.Linear(3, 2).double(), (torch.randn(5, 4, 3).double(),)
    case.targets, case.losses = torch.randn(5, 4, 2).double(), small_case().losses
    expected, loop = expected_sum(case), Loop(case, batch_first=False)
    moved = loop.moved(
        loss=lambda b: F.mse_loss(loop.model(b[0].transpose(0, 1)), b[1].transpose(0, 1))
    )
    assert_close(moved, expected)


def test_a_hugging_face_loss_is_split_by_record_even_with_ignored_labels():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 11, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    tokens = torch.randint(11, (4, 6))
    labels = tokens.masked_fill(torch.arange(6) > torch.arange(1, 5)[:, None], -100)
    alone = (model(x[None], labels=y[None]).loss for x, y in zip(tokens, labels, strict=True))
    rows = [torch.autograd.grad(loss, list(model.parameters())) for loss in alone]
    rows = torch.stack([nn.utils.parameters_to_vector(row) for row in rows])
    bound = rows.norm(dim=1).median().item()

    case = small_case()
    case.model, case.inputs, case.targets = model, (tokens,), labels
    loop = Loop(case, max_grad_norm=bound)
    moved = loop.moved(loss=lambda b: loop.model(b[0], labels=b[1], output_hidden_states=True).loss)
    assert_close(moved, clipped(rows, bound).sum(0), atol=1e-4, rtol=1e-4)


class WithLoss(nn.Module):
    def __init__(self, report):
        super().__init__()
        self.layers, self.report = small_case().model, report

    def forward(self, x):
        hidden = self.layers[:2](x)
        return self.report(self.layers[2:](hidden), hidden, self.layers)


def loop_over(report):
    case = small_case()
    case.model = WithLoss(report)
    return Loop(case)


def test_a_loss_over_several_outputs_counts_each_path_once():
    def each(y, hidden):
        return y.square().sum(1) + hidden.sum(1)

    case = small_case()
    case.model, case.losses = WithLoss(lambda y, hidden, _: each(y, hidden)), lambda out, _: out
    loop = loop_over(lambda y, hidden, _: {"loss": each(y, hidden).mean(), "rest": (y, hidden)})
    assert_close(loop.moved(loss=lambda b: loop.model(b[0])["loss"]), expected_sum(case))


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (lambda y, hidden, layers: [y.mean()], "only a scalar"),
        (lambda y, hidden, layers: [hidden.mean(), y], "other than through its batched outputs"),
        (lambda y, hidden, layers: [y - y.mean(0)], "model's own forward"),
    ],
)
def test_outputs_that_cannot_be_split_are_refused(report, message):
    loop = loop_over(report)
    with pytest.raises(EachgradError, match=message):
        loop.epoch(loss=lambda batch: loop.model(batch[0])[0].square().sum())


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda loop, b: loop.loss(b) + loop.case.model[0].weight.norm(), "reaches 0.weight"),
        (lambda loop, b: loop.loss(b) + loop.loss(b), "had 2"),
        (lambda loop, b: loop.case.model[0](b[0]).sum(), "had 0"),
        (lambda loop, b: loop.model(b[0].repeat(2, 1)).sum(), r"12 records.*\[24, 2\]"),
    ],
)
def test_loops_that_would_break_the_guarantee_are_refused(loss, message):
    loop = Loop(noise_multiplier=1.0)
    with pytest.raises(EachgradError, match=message):
        loop.epoch(loss=lambda batch: loss(loop, batch))
    loop.optimizer.original_optimizer.step()
    assert torch.equal(weights(loop.model), weights(small_case().model))
    assert loop.engine.get_epsilon(1e-5) == 0


def test_each_step_needs_a_fresh_batch_from_the_loader():
    loop = Loop(batch_size=4, noise_multiplier=1.0)
    batches = list(loop.loader)
    loop.epoch(batches)
    with pytest.raises(EachgradError, match="no fresh batch"):
        loop.epoch([[*loop.case.inputs, loop.case.targets]])
    assert loop.engine.get_epsilon(1e-5) == spent(3)


def test_a_loop_that_reads_ahead_still_clips_each_record_alone():
    case = small_case()
    dataset = TensorDataset(*case.inputs, case.targets)
    loop = Loop(
        case, loader=DataLoader(dataset, 2), noise_generator=torch.Generator().manual_seed(0)
    )
    loop.optimizer.param_groups[0]["lr"] = 0
    batches = list(loop.loader)
    assert {1, 2} <= {len(x) for x, _ in batches[1:]}
    for x, y in batches:
        loop.epoch([(x, y)], lambda batch: F.mse_loss(loop.model(batch[0]), batch[1]))
        released = nn.utils.parameters_to_vector(p.grad for p in case.model.parameters())
        alone = dataclasses.replace(small_case(), inputs=(x,), targets=y)
        assert_close(2 * released, expected_sum(alone) if len(x) else 0 * released)


def test_inputs_get_gradients_and_several_backward_calls_add_up():
    case, loop = small_case(), Loop()
    x, y = next(iter(loop.loader))
    (expected,) = torch.autograd.grad(F.mse_loss(case.model(x.requires_grad_()), y), x)
    loss = F.mse_loss(loop.model(x).mul_(1), y)
    loop.model.zero_grad()
    with pytest.raises(EachgradError, match="create_graph"):
        torch.autograd.grad(loss, x, create_graph=True)
    (0.25 * loss).backward(retain_graph=True)
    (0.75 * loss).backward()
    assert_close(x.grad, expected)
    assert_close(movement(loop.model, loop.optimizer.step), expected_sum(case))


@pytest.mark.parametrize("options", [{}, {"rand_on_empty": True}])
def test_empty_batches_of_dicts_are_counted_steps_of_noise(options):
    case, sizes = small_case(), []
    case.model.register_forward_pre_hook(lambda _, args: args[0].view(len(args[0]), -1))
    case.model = nn.Sequential(case.model)
    records = StackDataset(x=case.inputs[0], y=case.targets, name=["text"] * 12)
    loop = Loop(case, loader=DataLoader(records), noise_multiplier=1.0, **options)

    def loss(batch):
        sizes.append(len(batch["name"]))
        return F.mse_loss(loop.model(batch["x"]), batch["y"])

    assert loop.moved(loss=loss).isfinite().all()
    assert 0 in sizes
    assert loop.engine.get_epsilon(1e-5) == spent(12, rate=1 / 12)


def test_noise_has_the_right_size_and_only_a_generator_repeats_it():
    def noise(generator=None):
        case = small_case()
        case.model = nn.Linear(3, 4000).double()
        loop = Loop(case, noise_multiplier=2.0, max_grad_norm=3.0, noise_generator=generator)
        loop.epoch(loss=lambda batch: 0 * loop.model(batch[0]).sum())
        torch.manual_seed(0)
        return 12 * case.model.weight.grad

    assert noise().std() == pytest.approx(6, rel=0.05)
    assert not torch.equal(noise(), noise())
    assert torch.equal(*(noise(torch.Generator().manual_seed(1)) for _ in range(2)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_keep_batches_and_tickets_in_step():
    case = small_case()
    dataset = TensorDataset(*case.inputs, case.targets)
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True)
    loop = Loop(case, loader=loader, noise_multiplier=1.0)
    next(iter(loop.loader))
    for _ in range(2):
        loop.epoch(loss=lambda batch: F.mse_loss(loop.model(batch[0]), batch[1]))
    assert loop.engine.get_epsilon(1e-5) == spent(6)


def test_hooks_and_schedulers_work_and_every_step_is_counted():
    loop, seen = Loop(noise_multiplier=2.0), []
    loop.optimizer.attach_step_hook(lambda optimizer: seen.append("hook"))
    loop.optimizer.register_step_post_hook(lambda *_: seen.append("torch hook"))
    rates = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.5)
    noises = ExponentialNoise(loop.optimizer, gamma=0.5)
    for _ in range(2):
        loop.epoch()
        rates.step()
        noises.step()
    assert seen == ["hook", "torch hook"] * 2
    assert loop.optimizer.original_optimizer.param_groups[0]["lr"] == 3
    assert loop.engine.accountant.history == [(2.0, 1.0, 1), (1.0, 1.0, 1)]
    assert loop.engine.get_epsilon(1e-5) == pytest.approx(spent(1, 1.25**-0.5, 1.0), rel=1e-3)


@pytest.mark.parametrize("accountant", ["prv", "rdp"])
def test_calibration_counts_what_is_already_spent(accountant):
    engine = PrivacyEngine(accountant=accountant)
    for target in (2, 3):
        loop = Loop(engine=engine, batch_size=6, target_epsilon=target, target_delta=1e-5, epochs=1)
        loop.epoch(loss=lambda batch, loop=loop: F.mse_loss(loop.model(batch[0]), batch[1]))
        assert target - 0.01 < engine.get_epsilon(1e-5) <= target
    with pytest.raises(InvalidArgument, match="already spent"):
        Loop(engine=engine, target_epsilon=2, target_delta=1e-5, epochs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"poisson_sampling": False}, "poisson_sampling"),
        ({"clipping": "automatic"}, "clipping"),
        ({"normalize_clipping": True}, "normalize_clipping"),
        ({"clipping": "per_layer"}, "list of 4"),
        ({"grad_sample_mode": "no_op"}, "grad_sample_mode"),
        ({"target_unclipped_quantile": 0.5}, "target_unclipped_quantile"),
        ({"criterion": nn.MSELoss(reduction="sum")}, "reduction"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"loader": DataLoader(range(3), sampler=WeightedRandomSampler([1, 2, 3], 3))}, "Weighted"),
        (
            {"engine": PrivacyEngine(secure_mode=True), "noise_generator": torch.Generator()},
            "secure",
        ),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        Loop(**options)


def test_data_parallel_threads_are_refused():
    case = small_case()
    case.model = nn.DataParallel(case.model)
    with pytest.raises(InvalidArgument, match="Use DistributedDataParallel"):
        Loop(case)


def test_batch_norm_is_refused_whenever_it_trains_and_can_be_fixed():
    case = MIXING["batch_norm_train"]()
    with pytest.raises(SamplesInteract, match=r"Layer 2 \(BatchNorm2d\)"):
        Loop(case)
    case.model.eval()
    loop, before = Loop(case), case.model[2].running_mean.clone()
    loop.model.train()
    with pytest.raises(SamplesInteract, match="BatchNorm2d"):
        loop.epoch()
    assert torch.equal(case.model[2].running_mean, before)
    with pytest.warns(UserWarning, match="learnt statistics"):
        case.model = ModuleValidator.fix(case.model)
    assert PrivacyEngine().is_compatible(module=case.model)
    assert Loop(case).moved().any()


@pytest.mark.parametrize("name", ["minibatch_stddev", "input_batch_mean"])
def test_mixing_inside_the_module_is_refused(name):
    loop = Loop(MIXING[name]())
    with pytest.raises(SamplesInteract, match="Records meet in layer"):
        loop.epoch()
    assert len(loop.engine.accountant) == 0


def test_a_write_to_a_buffer_is_undone_and_refused():
    case = small_case()
    case.model.register_buffer("total", torch.zeros(()))
    case.model[0].register_forward_pre_hook(lambda _, x: case.model.total.add_(x[0].sum()) * x[0])
    with pytest.raises(SamplesInteract, match="changes total"):
        Loop(case).epoch()
    assert case.model.total == 0


def test_copies_are_plain_models_and_kept_losses_hold_no_activations():
    loop, activations, kept = Loop(), [], []
    assert gradient_rows(dataclasses.replace(loop.case, model=copy.deepcopy(loop.model))).any()
    loop.epoch()
    loop.case.model[1].register_forward_hook(
        lambda *call: activations.append(weakref.ref(call[2].untyped_storage()))
    )
    loop.epoch(loss=lambda batch: kept.append(loop.loss(batch)) or kept[-1])
    loop.loss(next(iter(loop.loader)))
    assert {activation() for activation in activations} == {None}
    assert "_module.0.weight" in loop.model.state_dict()
    assert loop.model.to_standard_module() is loop.case.model
