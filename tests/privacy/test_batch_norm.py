"""Replacing BatchNorm, by eachgrad's rule and by Opacus's."""

import copy
import pickle
import warnings

import opacus
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from eachgrad import InvalidArgument, SamplesInteract
from eachgrad.compat.opacus import ModuleValidator
from eachgrad.compat.opacus.validators import errors
from eachgrad.privacy import replace_batch_norm
from tests.privacy.helpers import movement, trainer_for
from tests.zoo import MIXING


def test_replacing_batch_norm_makes_a_model_trainable():
    case = MIXING["batch_norm_train"]()
    optimizer, scale = torch.optim.SGD(case.model.parameters(), lr=0.1), case.model[2].weight
    assert replace_batch_norm(case.model, groups=3, keep_statistics=False) is case.model
    assert (case.model[2].num_groups, case.model[2].weight is scale) == (2, True)
    assert movement(case.model[2], trainer_for(case, optimizer).step).all()


def test_replacing_keeps_sharing_and_leaves_features_something_to_normalise():
    shared = nn.BatchNorm1d(32, affine=False)
    model = replace_batch_norm(nn.Sequential(shared, nn.Sequential(shared)))
    assert model[0] is model[1][0]
    assert model(torch.randn(1, 32)).std(correction=0) == pytest.approx(1, abs=1e-3)
    assert isinstance(replace_batch_norm(nn.BatchNorm3d(3)), nn.GroupNorm)


def test_replacing_refuses_a_subclass_that_does_more():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    model = nn.Sequential(nn.BatchNorm2d(4), WithActivation(4))
    with pytest.raises(InvalidArgument, match=r"1 \(WithActivation\)"):
        replace_batch_norm(model)
    assert isinstance(model[0], nn.BatchNorm2d)


class NormDropAct(nn.BatchNorm2d):
    """It has the parts of timm's BatchNormAct2d, and keeps them in the other order."""

    def __init__(self, channels, then=lambda x: x):
        super().__init__(channels)
        self.act, self.drop, self.then = nn.PReLU(channels), nn.Softshrink(), then

    def forward(self, x):
        assert x.ndim == 4
        return self.then(self.act(self.drop(super().forward(x))))


def pretrained(norm=nn.BatchNorm2d, channels=48):
    model = nn.Sequential(nn.Conv2d(3, channels, 1), norm(channels))
    for parameter in model[1].parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    model(3 + torch.randn(4, 3, 5, 5))
    return model


def test_layers_that_a_subclass_applies_afterwards_are_kept():
    model, x = pretrained(NormDropAct), torch.randn(2, 3, 5, 5)
    old = model[1]
    expected = old.act(old.drop(F.group_norm(model[0](x), 24, old.weight, old.bias)))
    names = dict(model.named_parameters())
    replace_batch_norm(model, keep_statistics=False)
    assert_close(pickle.loads(pickle.dumps(model))(x), expected)
    assert dict(model.named_parameters()) == names
    with pytest.raises(InvalidArgument, match="does more than apply its child layers"):
        replace_batch_norm(NormDropAct(4, then=torch.tanh))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, NormDropAct])
def test_a_pretrained_model_can_keep_its_function_in_training_mode(norm):
    model, x = pretrained(norm), torch.randn(2, 3, 5, 5)
    original = copy.deepcopy(model).eval()
    replace_batch_norm(model, keep_statistics=True).train()
    assert torch.equal(model(x), original(x))
    assert_close(dict(model.state_dict()), dict(original.state_dict()), rtol=0, atol=0)
    assert ModuleValidator.is_valid(model)


@pytest.mark.parametrize("replace", [replace_batch_norm, ModuleValidator.fix])
def test_only_the_loss_of_learnt_statistics_points_to_eval_mode(replace):
    with pytest.warns(UserWarning, match="eval mode.*keep_statistics=True") as caught:
        replace(pretrained())
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        replace(nn.BatchNorm2d(4))


@pytest.mark.filterwarnings("ignore:This model's BatchNorm")
@pytest.mark.parametrize("options", [{}, {"num_groups": 3}, {"replace_bn_with_in": True}])
def test_fix_builds_the_model_that_opacus_builds(options):
    model = nn.Sequential(
        *pretrained(),
        nn.BatchNorm2d(48).requires_grad_(False).eval(),
        *(nn.Conv2d(48, 6, 1), nn.BatchNorm2d(6, eps=0.1), nn.Flatten(2), nn.BatchNorm1d(6)),
    )
    ours = ModuleValidator.fix_and_validate(model, **options)
    theirs, x = opacus.validators.ModuleValidator.fix(model, **options), torch.randn(2, 3, 5, 5)
    assert repr(ours) == repr(theirs)
    assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
    assert_close(ours(x), theirs(x))
    assert isinstance(model[1], nn.BatchNorm2d)


def test_errors_have_opacuss_classes():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.InstanceNorm1d(6, track_running_stats=True))
    found = ModuleValidator.validate(model)
    expected = [errors.ShouldReplaceModuleError, errors.IllegalModuleConfigurationError]
    assert list(map(type, found)) == expected
    assert all(isinstance(e, ValueError) and isinstance(e, SamplesInteract) for e in found)
    with pytest.raises(InvalidArgument, match="num_groups=4 does not divide"):
        ModuleValidator.fix(model, num_groups=4)
