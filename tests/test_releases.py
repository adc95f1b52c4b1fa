"""The guards for differences between torch's releases, on whichever release is installed."""

import pytest
import torch
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from eachgrad import releases
from eachgrad.privacy.flow.places import frames


@pytest.mark.parametrize(
    ("version", "is_newer"),
    [
        ("2.10.0+cu128", False),
        ("2.13.0a0+git1234567", False),
        ("2.16.0+cpu", False),
        ("2.16.1", True),
        ("2.17.0.dev20270104+cu132", True),
        ("2.100.0", True),
        ("3.0.0", True),
    ],
)
def test_which_releases_are_newer_than_tested(monkeypatch, version, is_newer):
    monkeypatch.setattr(releases, "NEWEST_TESTED", (2, 16, 0))
    monkeypatch.setattr(torch, "__version__", version)
    assert releases.is_newer_than_tested() is is_newer


def test_a_mode_is_shown_each_backward_or_can_tell_that_it_is_in_one():
    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            shown.append(func is torch.autograd.backward)
            inside.append(releases.is_in_hidden_backward())
            return func(*args, **(kwargs or {}))

    loss, shown, inside = torch.ones((), requires_grad=True), [], []
    with Mode():
        (2 * loss).backward()
        assert not any(inside)
        torch.autograd.backward(loss, torch.ones(()))
    assert any(inside) == releases.HIDES_BACKWARD != any(shown)


def note(seen):
    seen.append(releases.running_function(frames()))


class WithContext(Function):
    @staticmethod
    def forward(ctx, x, seen, *others):
        note(seen)
        return x * 2


class Inheriting(WithContext):
    pass


class Decorated(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, seen, gain):
        note(seen)
        return x * gain


class WithSetup(Function):
    @staticmethod
    def forward(x, seen, gain):
        note(seen)
        return x * gain

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


@pytest.mark.parametrize("function", [WithContext, Inheriting, Decorated, WithSetup])
@pytest.mark.parametrize("as_installed", [False, True])
def test_the_running_function_and_its_arguments(monkeypatch, function, as_installed):
    if not as_installed:
        monkeypatch.setattr(releases, "_APPLY", None)
    x, seen = torch.ones(2, requires_grad=True), []
    function.apply(x, seen, 3.0)
    assert seen == [(function, (x, seen, 3.0), {})]
    assert releases.running_function(frames()) is None
