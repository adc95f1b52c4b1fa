"""Fetching: the generators that a dataset holds, and the way to an accelerator."""

import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset

from eachgrad import PrivateTrainer
from eachgrad.privacy.data import batches, transfer
from eachgrad.privacy.loop import copies
from tests.privacy.helpers import movement, small_case, trainer_for
from tests.privacy.opacus_loop import Loop, expected_sum

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SHARED = np.random.default_rng()


def crops(in_compose):
    from monai.data import Dataset
    from monai.transforms import Compose, RandSpatialCrop

    crop = RandSpatialCrop([4])
    return Dataset([torch.arange(9000.0)[None]] * 3, Compose([crop]) if in_compose else crop)


class Drawing(Dataset):
    def __init__(self):
        own = torch.Generator()
        own.seed()
        held = random.Random()
        self.draws = [lambda: held.random(), partial(torch.rand, (), generator=own)]

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.tensor([[SHARED.random(), *(float(draw()) for draw in self.draws), 0]])


DATASETS = {
    "MONAI": lambda: crops(in_compose=True),
    "MONAI's class-wide state": lambda: crops(in_compose=False),
    "others": lambda: ConcatDataset([Drawing()]),
}


def released(dataset, **options):
    """Each step's mean record."""
    model, found = nn.Linear(4, 1, bias=False), []
    PrivateTrainer(
        *(model, torch.optim.SGD(model.parameters(), lr=0), dataset, lambda x: model(x).flatten()),
        batch_size=3,
        max_norm=1e9,
        delta=1e-5,
        steps=2,
        noise_multiplier=0.0,
        callback=lambda _: found.append(model.weight.grad[0, :3].clone()),
        **options,
    ).fit(progress=False)
    return torch.stack(found)


@pytest.mark.parametrize("name", DATASETS)
def test_workers_draw_apart_and_a_seed_fixes_what_they_draw(name):
    make = DATASETS[name]
    unseeded = released(make(), num_workers=2)
    assert (unseeded[0] != unseeded[1]).all()
    seeded, state = released(make(), seed=1), SHARED.bit_generator.state
    assert (seeded[0] != seeded[1]).all()
    assert torch.equal(released(make(), seed=1, num_workers=2), seeded)
    assert (released(make(), seed=2) != seeded).all()
    assert SHARED.bit_generator.state == state


def test_the_drop_ins_workers_draw_apart_in_every_epoch():
    loader = Loop(loader=DataLoader(Drawing(), 3, num_workers=1)).loader
    first, second = (batch.tolist() for _ in range(2) for batch in loader)
    assert (np.array(first) != np.array(second))[..., :3].all()


class Accelerator(TorchFunctionMode):
    """Lets the CPU stand for a device that needs pinned memory, and lists what happens."""

    def __init__(self, monkeypatch):
        self.events, self.pinned = [], []
        for module in (transfer, batches, copies):
            monkeypatch.setattr(module, "can_pin", lambda device: True)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: self.pin(x))
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: any(x is y for y in self.pinned))
        monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
        monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: self.events.append("wait"))

    def pin(self, tensor):
        self.pinned.append(tensor.clone())
        self.events.append("pin")
        return self.pinned[-1]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and args[0].is_pinned():
            self.events.append("copy" if (kwargs or {}).get("non_blocking") else "blocking copy")
        return func(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_trainer_pins_ahead_and_never_blocks(monkeypatch, workers):
    options = {"steps": 3, "seed": 1, "num_workers": workers}
    plain, case = small_case(), small_case()
    expected = movement(plain.model, partial(trainer_for(plain, **options).fit, progress=False))
    with Accelerator(monkeypatch) as device:
        trainer = trainer_for(case, callback=lambda _: device.events.append("done"), **options)
        assert_close(movement(case.model, partial(trainer.fit, progress=False)), expected)
    pins, copied = ["pin"] * 2, ["copy"] * 2
    assert device.events == [*pins, *(*copied, *pins, "done") * 2, *copied, "done"]


def test_an_error_in_reading_ahead_waits_for_its_own_step(monkeypatch):
    class Failing(TensorDataset):
        def __getitem__(self, index):
            if trainer.steps_taken == 1 and not mended:
                raise OSError("unreadable")
            return super().__getitem__(index)

    Accelerator(monkeypatch)
    case, mended = small_case(), False
    trainer = trainer_for(case, dataset=Failing(*case.inputs, case.targets), steps=2)
    trainer.step()
    with pytest.raises(OSError, match="unreadable"):
        trainer.step()
    mended = True
    trainer.step()
    assert trainer.steps_taken == 2


@pytest.mark.parametrize("writes", [False, True])
def test_the_drop_in_pins_ahead_and_waits_only_if_the_source_is_used_again(monkeypatch, writes):
    case = small_case(40)
    with Accelerator(monkeypatch) as device:
        loop = Loop(case, batch_size=20, noise_multiplier=1.0)
        for x, y in loop.loader:
            inputs, targets = x.to("cpu", copy=True), y.to(device="cpu", copy=True)
            assert len(x) == x.shape[0]
            if writes:
                x.zero_()
            F.mse_loss(loop.model(inputs), targets).backward()
            loop.optimizer.step()
            device.events.append("done")
    pins, step = ["pin"] * 2, ["copy"] * 2 + ["wait"] * writes
    assert device.events == [*pins, *step, *pins, "done", *step, "done"]


def test_pinned_batches_give_the_same_update(monkeypatch):
    Accelerator(monkeypatch)
    assert_close(Loop().moved(), expected_sum(small_case()))


def test_batches_reach_each_kind_of_device_as_it_needs():
    class Moves(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not torch.Tensor.to:
                return func(*args, **(kwargs or {}))
            return args[0].dtype, kwargs["non_blocking"]

    class Encoded:
        def to(self, device, *, non_blocking=False):
            return non_blocking

    batch = {"label": torch.ones(1, dtype=torch.float64), "text": Encoded()}
    with Moves():
        moved = [transfer.to_device(batch, torch.device(name)) for name in ("cuda", "mps")]
    assert moved == [
        {"label": (torch.float64, True), "text": True},
        {"label": (torch.float32, False), "text": False},
    ]
    (packed,) = transfer.to_device((pack_sequence([torch.ones(2)]),), torch.device("meta"))
    assert (packed.data.is_meta, packed.batch_sizes.is_cpu) == (True, True)
