import copy
import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import ChainDataset, DataLoader

from eachgrad import EachgradError, InvalidArgument
from tests.privacy.helpers import small_case, trainer_for, weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"batch_size": value}, "batch_size") for value in (0, 2.5, 13, True, "4")),
        *(({"max_norm": value}, "max_norm") for value in (0, -1, math.inf, math.nan, None)),
        *(({"delta": value}, "delta") for value in (0, 1, math.nan)),
        *(({"noise_multiplier": value}, "noise_multiplier") for value in (-1, math.nan, None)),
        *(({"epsilon": value}, "epsilon") for value in (0, math.inf)),
        *(({"sparsity": value}, "sparsity") for value in (-0.1, 1)),
        *(({name: 0}, name) for name in ("steps", "epochs", "micro_batch", "views", "mask_every")),
        *(({name: 3}, name) for name in ("callback", "collate_fn", "average", "scheduler")),
        ({"seed": 1.5}, "seed"),
        ({"num_workers": -1}, "num_workers"),
        ({"epochs": 1, "steps": 1}, "one of epochs and steps"),
        ({"epsilon": 1, "noise_multiplier": 1}, "one of epsilon and noise_multiplier"),
        ({"clipping": "quantile"}, "clipping"),
        ({"max_norm": {"0.weight": 1.0}}, "per_layer"),
        ({"max_norm": {"0.wait": 1.0}, "clipping": "per_layer"}, r"0\.weight.*0\.wait"),
        ({"dataset": DataLoader(range(12))}, "loader.dataset"),
        ({"dataset": ChainDataset([])}, "map-style"),
        ({"dataset": {"x": torch.ones(12)}}, "StackDataset"),
        ({"dataset": []}, "dataset's size"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InvalidArgument, match=message):
        trainer_for(small_case(), **options)


def test_a_large_delta_warns():
    with pytest.warns(UserWarning, match="delta") as caught:
        trainer_for(small_case(), delta=1 / 12)
    assert caught[0].filename.endswith("helpers.py")


@pytest.mark.parametrize("reduce", [torch.mean, lambda each: each, lambda each: each.sum(0), float])
def test_losses_must_be_one_for_each_record(reduce):
    case = small_case()

    def batch_losses(batch):
        return 0.0 if reduce is float else reduce(case.model(batch[0]) - batch[1])

    with pytest.raises(InvalidArgument, match='reduction="none"'):
        trainer_for(case, batch_losses=batch_losses).step()


def test_a_parameter_outside_the_model_is_refused_whenever_it_arrives():
    case = small_case()
    optimizer = torch.optim.SGD(case.model.parameters(), lr=1.0)
    trainer, before = trainer_for(case, optimizer), weights(case.model)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(7))]})
    for attempt in (trainer.step, lambda: trainer_for(case, optimizer)):
        with pytest.raises(InvalidArgument, match=r"not the model's \(shapes \[\(7,\)"):
            attempt()
    assert torch.equal(weights(case.model), before)


def test_models_with_nothing_to_train_yet_are_refused():
    case = small_case()
    case.model.requires_grad_(False)
    with pytest.raises(InvalidArgument, match="no trainable"):
        trainer_for(case)
    case.model = nn.LazyLinear(2)
    with pytest.raises(InvalidArgument, match="weight is not initialised"):
        trainer_for(case)


def test_optimisers_and_schedulers_that_need_the_loss_are_refused():
    case = small_case()
    optimizer = torch.optim.SGD(case.model.parameters(), lr=1.0)
    with pytest.raises(InvalidArgument, match="line search"):
        trainer_for(case, torch.optim.LBFGS(case.model.parameters(), line_search_fn="strong_wolfe"))
    with pytest.raises(InvalidArgument, match="public data"):
        trainer_for(case, optimizer, scheduler=ReduceLROnPlateau(optimizer))
    with pytest.raises(InvalidArgument, match="another optimiser"):
        trainer_for(case, scheduler=StepLR(optimizer, 1))


def test_the_dataset_may_not_change_size():
    case = small_case()
    records = list(zip(case.inputs[0], case.targets, strict=True))
    trainer = trainer_for(case, dataset=records)
    records.pop()
    with pytest.raises(EachgradError, match="had 12 records and now has 11"):
        trainer.step()


def test_the_noise_level_and_the_key_stay_inside():
    trainer = trainer_for(small_case(), noise_multiplier=1.0)
    with pytest.raises(AttributeError):
        trainer.noise_multiplier = 0.0
    with pytest.raises(EachgradError, match="cannot be copied"):
        copy.deepcopy(trainer)


def test_without_the_extra_imports_work_and_constructors_name_it():
    script = """
import sys
sys.modules.update(dict.fromkeys(["cryptography", "dp_accounting", "scipy"]))
from eachgrad import *
from eachgrad.compat.opacus import PrivacyEngine
trainer = lambda: PrivateTrainer(*[None] * 4, batch_size=1, max_norm=1, delta=0.1)
for build in (trainer, PrivacyEngine):
    try:
        build()
    except ModuleNotFoundError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.count("'privacy' extra") == 2, result.stderr
