"""Each layer, and whole models, under each split: values, gradients and second derivatives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import eachgrad as eg
from tests.parallel.models import MODELS, StyleBlock
from tests.parallel.oracle import (
    SPLITS,
    assert_matches_one_process,
    no_gathering,
    randn,
    sharded_copy,
)

IMAGE = (2, 5, 11, 6)
LAYERS = {
    "conv1d": lambda: (nn.Conv1d(5, 7, 5, stride=2, padding=2), randn(2, 5, 17)),
    "conv2d": lambda: (nn.Conv2d(5, 7, 3, padding=1), randn(*IMAGE)),
    "conv3d": lambda: (nn.Conv3d(5, 7, 3, (2, 1, 1), 1, bias=False), randn(2, 5, 9, 4, 3)),
    "no padding": lambda: (nn.Conv2d(5, 7, (4, 2)), randn(*IMAGE)),
    "dilated": lambda: (nn.Conv2d(5, 7, 3, padding=(3, 2), dilation=2), randn(*IMAGE)),
    "same, even kernel": lambda: (nn.Conv2d(5, 7, 4, padding="same"), randn(*IMAGE)),
    "reflect": lambda: (nn.Conv2d(5, 7, 5, padding=2, padding_mode="reflect"), randn(*IMAGE)),
    "replicate": lambda: (nn.Conv2d(5, 7, 3, padding=2, padding_mode="replicate"), randn(*IMAGE)),
    "circular": lambda: (nn.Conv2d(5, 7, 3, padding=1, padding_mode="circular"), randn(*IMAGE)),
    "groups": lambda: (nn.Conv2d(15, 9, 3, groups=3), randn(2, 15, 9, 4)),
    "unbatched": lambda: (nn.Conv2d(5, 7, 3), randn(5, 6, 11)),
    "channels last": lambda: (nn.Conv2d(5, 7, 3), randn(2, 11, 6, 5).permute(0, 3, 1, 2)),
    "transposed1d": lambda: (nn.ConvTranspose1d(5, 7, 2, 3, output_padding=2), randn(2, 5, 7)),
    "transposed2d": lambda: (nn.ConvTranspose2d(5, 7, 4, 2, 1), randn(*IMAGE)),
    "transposed3d": lambda: (
        nn.ConvTranspose3d(5, 7, 3, 2, 1, 1, dilation=2),
        randn(1, 5, 7, 2, 3),
    ),
    "transposed groups": lambda: (nn.ConvTranspose2d(9, 15, 3, groups=3), randn(2, 9, 7, 3)),
    "standardised": lambda: (eg.nn.WSConv2d(5, 7, 3, padding=1, gain=0.3), randn(*IMAGE)),
    "one group": lambda: (nn.GroupNorm(1, 5), randn(*IMAGE)),
    "groups across ranks": lambda: (nn.GroupNorm(5, 20), randn(2, 20, 7)),
    "groups within ranks": lambda: (nn.GroupNorm(6, 12), randn(2, 12, 5, 2, 3)),
    "no affine": lambda: (nn.GroupNorm(1, 5, affine=False), randn(*IMAGE)),
    "fused activation": lambda: (eg.nn.GroupNorm(5, 10, activation="silu"), randn(2, 10, 7, 3)),
}
MODULATED = {
    "plain": {},
    "to rgb": {"kernel_size": 1, "demodulate": False},
    "up": {"up": 2, "noise": True},
    "down": {"down": 2},
    "up and down": {"up": 3, "down": 2, "flip_weight": False},
    "no filter": {"up": 2, "down": 2, "resample_filter": None},
    "cropping": {"padding": (2, 0, -1, 1), "bias": False},
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(mesh, name, split):
    layer, x = LAYERS[name]()
    with no_gathering():
        assert_matches_one_process(mesh, layer, split, x)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", MODULATED)
def test_modulated_convolution(mesh, name, split):
    layer = eg.nn.ModulatedConv2d(5, 7, **{"kernel_size": 3, "style_dim": 4} | MODULATED[name])
    with no_gathering():
        assert_matches_one_process(mesh, layer, split, randn(*IMAGE), randn(2, 4))


@pytest.mark.parametrize("split", SPLITS)
def test_modulated_convolution_in_one_and_three_dimensions(mesh, split):
    line, volume = eg.nn.ModulatedConv1d(5, 7, 3, down=2), eg.nn.ModulatedConv3d(5, 5, 3, up=2)
    with no_gathering():
        assert_matches_one_process(mesh, line, split, randn(2, 5, 13), randn(2, 5))
        assert_matches_one_process(mesh, volume, split, randn(1, 5, 5, 2, 2), randn(1, 5))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", MODELS)
def test_model(mesh, name, split):
    model, *inputs = MODELS[name]()
    with no_gathering():
        assert_matches_one_process(mesh, model, split, *inputs)


@pytest.mark.parametrize("split", SPLITS)
def test_noise_is_what_one_process_draws(mesh, split):
    with no_gathering():
        assert_matches_one_process(mesh, StyleBlock(), split, randn(2, 4), second=False)


def match_models(mesh):
    for name in ("unet", "style block", "critic"):
        for split in SPLITS:
            model, *inputs = MODELS[name]()
            assert_matches_one_process(mesh, model, split, *inputs, second=False)


def test_a_mesh_of_one_rank(groups):
    groups[1].run(match_models)


def match_convolution(mesh, split, transposed, channels, groups, kernel, extra_rows, **geometry):
    kind = nn.ConvTranspose1d if transposed else nn.Conv1d
    if transposed:
        geometry["output_padding"] = extra_rows % max(geometry["stride"], geometry["dilation"])
    layer = kind(channels[0] * groups, channels[1] * groups, kernel, groups=groups, **geometry)
    with no_gathering():
        x = randn(2, layer.in_channels, 21 + extra_rows)
        assert_matches_one_process(mesh, layer, split, x, second=False)


@settings(max_examples=40)
@given(
    geometry=st.fixed_dictionaries(
        {
            "split": st.sampled_from([*SPLITS, "height"]),
            "transposed": st.booleans(),
            "channels": st.tuples(*[st.sampled_from([3, 5, 6])] * 2),
            "groups": st.integers(1, 4),
            "kernel": st.integers(1, 5),
            "extra_rows": st.integers(0, 6),
            "stride": st.integers(1, 4),
            "padding": st.integers(0, 6),
            "dilation": st.integers(1, 3),
        }
    )
)
def test_any_geometry(group, geometry):
    group.run(match_convolution, **geometry)


@pytest.mark.parametrize("split", ["out_channels", "height"])
def test_group_norm_is_accurate_at_a_large_mean(mesh, split):
    layer, x = nn.GroupNorm(1, 5), torch.randn(2, 5, 31, 16) + 1000
    result = sharded_copy(layer, mesh, split)(x).full_tensor()
    torch.testing.assert_close(result.double(), layer.double()(x.double()), rtol=0, atol=3e-4)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("precision", ["autocast", "float16"])
@pytest.mark.ranks(2)
def test_low_precision(mesh, precision, split):
    model, *inputs = MODELS["style block"]()
    dtype = torch.float16 if precision == "float16" else torch.float32
    inputs, results = [x.to(dtype) for x in inputs], []
    sharded = sharded_copy(model.to(dtype), mesh, split)
    with torch.autocast("cpu", enabled=precision == "autocast"), no_gathering():
        results = sharded(*inputs).full_tensor(), model(*inputs)
    torch.testing.assert_close(*results, rtol=0.05, atol=0.1)
    results[0].sum().backward()
    assert all(parameter.grad.dtype == dtype for parameter in sharded.parameters())
