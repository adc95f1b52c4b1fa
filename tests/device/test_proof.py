"""A kernel gives way to its twin if it is wrong, fails to compile or is slower."""

import logging
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import eachgrad as eg
from eachgrad.kernels import cuda
from eachgrad.kernels.cuda import proof
from eachgrad.kernels.cuda.proof import Proven
from eachgrad.privacy.mechanism.keystream import Key, Purpose
from eachgrad.privacy.mechanism.noise import noisy_mean


def doubled(x):
    return 2 * x


def wrong_at_the_edge(x):
    return torch.cat([2 * x[:-1], x[-1:] + 1])


def uncompiled(x):
    raise SyntaxError("no such instruction")


@pytest.mark.parametrize(
    ("tuned", "reason"),
    [
        (wrong_at_the_edge, "its result differs"),
        (lambda x: x * torch.nan, "its result differs"),
        (lambda x: 2 * x[None], "its result differs"),
        (uncompiled, "no such instruction"),
    ],
)
def test_a_faulty_kernel_never_sees_real_values_and_is_reported_once(tuned, reason, caplog):
    tuned, x = mock.Mock(wraps=tuned), torch.randn(5, 64)
    kernel = Proven("doubling", tuned, doubled)
    for rows in (x, x, x[:3]):
        assert torch.equal(kernel(rows), 2 * rows)
    assert tuned.call_count == 2  # Once for each class of sizes.
    assert not any(torch.isin(call.args[0], x).any() for call in tuned.call_args_list)
    (message,) = caplog.messages
    assert "replaces the Triton doubling" in message
    assert reason in message


@pytest.mark.parametrize(
    ("slowness", "options", "is_chosen"),
    [(0.5, {}, True), (1.05, {}, True), (2, {}, False), (2, {"timed": False}, True)],
)
def test_a_slower_kernel_gives_way_quietly(slowness, options, is_chosen, monkeypatch, caplog):
    monkeypatch.setattr(proof, "seconds", lambda kernel, *_: 1 if kernel is doubled else slowness)
    kernel = Proven("doubling", lambda x: x + x, doubled, **options)
    assert kernel.is_chosen(torch.ones(4)) == is_chosen
    assert not caplog.messages


def test_deterministic_runs_are_not_timed(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(proof, "seconds", mock.Mock(side_effect=AssertionError))
    assert Proven("doubling", lambda x: x + x, doubled).is_chosen(torch.ones(4))


def test_a_proof_has_the_real_layout_serves_nearby_sizes_and_draws_no_global_numbers():
    tuned, whole = mock.Mock(wraps=doubled), torch.ones(40, 6, 33)
    kernel, state = Proven("doubling", tuned, doubled), torch.get_rng_state()
    for count in range(33, 41):
        assert kernel.is_chosen(whole[:count, :, 1:].mT)
    ((example,),) = (call.args for call in tuned.call_args_list)
    assert (example.shape, example.stride(), example.storage_offset()) == (
        (33, 32, 6),
        (198, 1, 33),
        1,
    )
    assert torch.equal(state, torch.get_rng_state())


def test_a_later_failure_gives_way_too(caplog):
    tuned = mock.Mock(side_effect=[mock.DEFAULT, SyntaxError], wraps=doubled)
    kernel, x = Proven("doubling", tuned, doubled), torch.ones(3)
    for _ in range(2):
        assert torch.equal(kernel(x), 2 * x)
    assert (tuned.call_count, len(caplog.messages)) == (2, 1)


def test_a_twin_that_does_not_fit_meets_the_kernel_on_fewer_samples():
    def hungry(x):
        if len(x) > 2:
            raise torch.OutOfMemoryError
        return 2 * x

    x = torch.randn(9, 4)
    assert torch.equal(Proven("doubling", doubled, hungry)(x), 2 * x)
    assert not Proven("doubling", wrong_at_the_edge, hungry).is_chosen(x)


def test_a_wrong_cipher_gives_way_to_cryptographys(device, monkeypatch, caplog):
    from eachgrad.kernels.cuda import noise

    def draw():
        stream, weight = Key.create(0).stream(Purpose.NOISE, 0), torch.empty(99, device=device)
        return noisy_mean({}, {"weight": weight}, stream, deviation=1.0, divisor=1.0)

    with eg.tuned_kernels(False):
        expected = draw()
    monkeypatch.setattr(noise, "_CONSTANT", b"expand 32-byte K")
    monkeypatch.setattr(noise.add_noise, "verdicts", {})
    torch.testing.assert_close(draw(), expected, atol=0, rtol=0)
    assert "replaces the Triton noise" in caplog.text
    caplog.clear()


def test_explain_names_the_kernel_that_runs(device, monkeypatch):
    from eachgrad.kernels.cuda import convolution

    layer, x = nn.Conv1d(2, 3, 3, device=device), torch.randn(2, 2, 20, device=device)

    def kernel(seconds_of_triton):
        monkeypatch.setattr(convolution.weight_grads, "verdicts", {})
        times = {convolution.weight_grads.tuned: seconds_of_triton}
        monkeypatch.setattr(proof, "seconds", lambda kernel, *_: times.get(kernel, 1))
        return eg.explain(layer(x).sum((1, 2)), layer).parameters["weight"].kernel

    assert kernel(0.5).startswith("Triton convolution")
    assert kernel(2).startswith("one grouped stock kernel")


def test_without_triton_the_twins_run(monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith(f"{cuda.__name__}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(cuda, "_can_import", cuda.cache(cuda._can_import.__wrapped__))
    layer = nn.Conv1d(2, 3, 3, device="meta")
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            found = eg.explain(layer(torch.ones(2, 2, 20, device="meta")).sum((1, 2)), layer)
    assert "Triton" not in str(found)
    assert caplog.text.count("Triton cannot be used") == 1
