"""The rest of what scripts for Opacus import, against Opacus itself."""

import copy
import importlib

import opacus
import pytest
import torch
import torch.nn.functional as F
from opacus.accountants.utils import get_noise_multiplier as their_noise
from opacus.grad_sample.functorch import make_functional as their_functional
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from eachgrad import InvalidArgument
from eachgrad.compat.opacus import GradSampleModule, PrivacyEngine, accountants, schedulers
from eachgrad.compat.opacus.accountants.utils import get_noise_multiplier
from eachgrad.compat.opacus.data_loader import DPDataLoader
from eachgrad.compat.opacus.distributed import DifferentiallyPrivateDistributedDataParallel
from eachgrad.compat.opacus.grad_sample.functorch import make_functional
from eachgrad.compat.opacus.lightning import DPLightningDataModule
from tests.privacy.helpers import movement, small_case, weights
from tests.privacy.opacus_loop import Loop, expected_sum, spent
from tests.zoo import CASES, oracle

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
HISTORY = [(1.2, 0.01, 300), (0.9, 0.02, 50)]


@pytest.mark.parametrize("alphas", [None, [2, 4.5, 8, 32]])
def test_the_renyi_accountant_agrees(alphas):
    ours, theirs = accountants.RDPAccountant(), opacus.accountants.RDPAccountant()
    for accountant in (ours, theirs):
        accountant.history = [(5.0, 1.0, 1000)]
        accountant.history = HISTORY[:1]
        accountant.history.append(HISTORY[1])
        accountant.step(noise_multiplier=0.9, sample_rate=0.02)
    assert ours.history == theirs.history
    epsilon, alpha = theirs.get_privacy_spent(delta=1e-5, alphas=alphas)
    found = ours.get_privacy_spent(delta=1e-5, alphas=alphas)
    assert found == (
        pytest.approx(epsilon, rel=1e-4 if alphas else 0.01),
        pytest.approx(alpha, 0.05),
    )
    assert ours.get_epsilon(1e-5, alphas=alphas) == found[0]


@pytest.mark.parametrize("options", [{"epochs": 2}, {"steps": 100, "alphas": [4, 6, 16]}])
def test_calibration_agrees(options):
    plan = {"target_epsilon": 3, "target_delta": 1e-5, "sample_rate": 0.02} | options
    found = get_noise_multiplier(**plan, epsilon_tolerance=0.1)
    assert found == pytest.approx(their_noise(**plan), rel=0.01)


def test_an_engines_history_can_grow_but_never_shrink():
    engine = PrivacyEngine()
    engine.accountant = accountants.create_accountant("prv")
    engine.accountant.history = [(1.0, 1.0, 2)]
    loop = Loop(engine=engine, noise_multiplier=1.0)
    loop.epoch()
    engine.accountant.history += [(1.0, 1.0, 1)]
    with pytest.raises(InvalidArgument, match="lacks steps"):
        engine.accountant.history = []
    with pytest.raises(InvalidArgument, match="would miss them"):
        engine.accountant = accountants.RDPAccountant()
    with pytest.raises(InvalidArgument, match="not be told"):
        PrivacyEngine().accountant = opacus.accountants.RDPAccountant()
    assert engine.get_epsilon(1e-5) == spent(4, rate=1.0)


def test_make_private_with_epsilon_takes_the_accountants_options():
    options = {"target_epsilon": 3, "target_delta": 1e-5, "epochs": 2, "alphas": [4, 8]}
    ours, theirs = (
        Loop(engine=engine(accountant="rdp"), epsilon_tolerance=1e-3, **options).optimizer
        for engine in (PrivacyEngine, opacus.PrivacyEngine)
    )
    assert ours.noise_multiplier == pytest.approx(theirs.noise_multiplier, rel=2e-3)


def test_a_new_expected_batch_size_is_honoured():
    ours, theirs = Loop(), Loop(engine=opacus.PrivacyEngine())
    ours.optimizer.expected_batch_size = theirs.optimizer.expected_batch_size = 24
    assert_close(ours.moved(), theirs.moved(), atol=1e-5, rtol=0)


SCHEDULES = {
    "ExponentialNoise": {"gamma": 0.5},
    "ExponentialGradClip": {"gamma": 0.5, "last_epoch": 2},
    "StepNoise": {"step_size": 2, "gamma": 0.5},
    "StepGradClip": {"step_size": 3, "gamma": 2.0},
    "LambdaNoise": {"noise_lambda": lambda epoch: 1 / (2 + epoch)},
    "LambdaGradClip": {"scheduler_function": lambda epoch: 2.0 + epoch},
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_agree_and_resume(name, tmp_path):
    def values(loop, schedule, steps):
        optimizer = loop.optimizer
        steps = range(steps)
        return [
            schedule.step() or (optimizer.noise_multiplier, optimizer.max_grad_norm) for _ in steps
        ]

    def start(package):
        loop = Loop(noise_multiplier=3.0)
        return loop, getattr(package, name)(loop.optimizer, **SCHEDULES[name])

    first, second = start(schedulers), start(schedulers)
    found, part = values(*first, 3), "noise_scheduler" if "Noise" in name else "grad_clip_scheduler"
    for (loop, schedule), verb in ((first, "save"), (second, "load")):
        given = {"path": tmp_path / "run.pt", "module": loop.model, part: schedule}
        getattr(loop.engine, f"{verb}_checkpoint")(**given)
    assert found + values(*second, 4) == values(*start(opacus.schedulers), 7)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_grad_samples_agree(reduction):
    def found(kind):
        case = small_case()
        model, x = kind(case.model, loss_reduction=reduction), case.inputs[0].requires_grad_()
        seen = []
        for rows in (12, 5, 1):
            F.mse_loss(model(x[:rows]), case.targets[:rows], reduction=reduction).backward()
            seen += [copy.deepcopy((p.grad, p.grad_sample)) for p in model.parameters()]
        model.zero_grad()
        assert all(p.grad_sample is None for p in model.parameters())
        assert not hasattr(model.to_standard_module()[0].weight, "grad_sample")
        return seen, x.grad

    assert_close(found(GradSampleModule), found(opacus.GradSampleModule))


@pytest.mark.parametrize("name", ["lstm", "tied_embedding"])
def test_grad_samples_of_models_that_opacus_cannot_take(name):
    case = CASES[name]()
    expected = oracle(case)
    case.losses(GradSampleModule(case.model)(*case.inputs), case.targets).mean().backward()
    assert_close({n: p.grad_sample for n, p in case.model.named_parameters()}, expected)


def test_a_module_that_is_wrapped_already_is_made_private():
    loop = Loop(small_case())
    wrapped = GradSampleModule(loop.model.to_standard_module())
    model, loop.optimizer, loop.loader = PrivacyEngine().make_private(
        module=wrapped,
        optimizer=loop.optimizer,
        data_loader=loop.loader,
        noise_multiplier=0.0,
        max_grad_norm=1.0,
    )
    loop.model = wrapped
    assert isinstance(model, GradSampleModule)
    assert_close(loop.moved(), expected_sum(small_case()))
    assert not hasattr(loop.case.model[0].weight, "grad_sample")


def test_a_functional_model_agrees():
    case = small_case()
    (ours, parameters), (theirs, _) = make_functional(case.model), their_functional(case.model)
    doubled = [2 * parameter for parameter in parameters]
    assert_close(ours(doubled, *case.inputs), theirs(doubled, *case.inputs))


def test_a_poisson_loader_works_alone():
    loader = DPDataLoader(TensorDataset(torch.arange(930)), sample_rate=1 / 93)
    batches = [batch for _ in range(5) for (batch,) in loader]
    sizes = torch.tensor([len(batch) for batch in batches]).float()
    assert (len(loader), len(batches)) == (93, 5 * 93)
    assert (sizes.mean(), sizes.var()) == (pytest.approx(10, abs=1), pytest.approx(10, abs=4))
    assert DPDataLoader.from_data_loader(DataLoader(range(10), 3)).sample_rate == 0.25


def test_several_processes_need_a_process_group():
    with pytest.raises(InvalidArgument, match="init_process_group"):
        DifferentiallyPrivateDistributedDataParallel(nn.Linear(1, 1))
    with pytest.raises(InvalidArgument, match="init_process_group"):
        DPDataLoader(range(3), sample_rate=0.5, distributed=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_lightning_module_that_makes_itself_private(package):
    lightning, case = importlib.import_module(package), small_case()

    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.records = TensorDataset(*case.inputs, case.targets)

        def train_dataloader(self):
            return DataLoader(self.records, 12)

        test_dataloader = train_dataloader

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.engine = small_case().model, PrivacyEngine()

        def forward(self, x):
            return self.layers(x)

        def configure_optimizers(self):
            loader = self.trainer.datamodule.train_dataloader()
            return self.engine.make_private(
                module=self,
                optimizer=torch.optim.SGD(self.parameters(), lr=12),
                data_loader=loader,
                noise_multiplier=1e-12,
                max_grad_norm=1.0,
                poisson_sampling=isinstance(loader, DPDataLoader),
            )[1]

        def training_step(self, batch):
            loss = F.mse_loss(self(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True)
            return loss

        test_step = training_step

    def trainer():
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
        return lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)

    model, data = Model(), DPLightningDataModule(Data())
    assert_close(movement(model, lambda: trainer().fit(model, data)), expected_sum(case))
    trainer().fit(model, data)
    before = weights(model)
    assert trainer().test(model, data, verbose=False)[0]["loss"] > 0
    with pytest.raises(InvalidArgument, match="DPLightningDataModule"):
        trainer().fit(model, Data())
    assert (len(model.engine.accountant), torch.equal(weights(model), before)) == (2, True)
