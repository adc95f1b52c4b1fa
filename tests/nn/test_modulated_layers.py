import pytest
import torch

import eachgrad as eg
from eachgrad.nn import ModulatedConv1d, ModulatedConv2d, ModulatedConv3d
from tests.nn import definitions
from tests.nn.definitions import assert_near


@pytest.mark.parametrize("options", [{}, {"up": 2, "flip_weight": False}, {"down": 2}])
@pytest.mark.parametrize("demodulate", [True, False])
@pytest.mark.parametrize("kind", [ModulatedConv1d, ModulatedConv2d, ModulatedConv3d])
def test_the_layer_is_its_formula(kind, demodulate, options):
    options, rank = options | {"demodulate": demodulate}, kind.rank
    layer = kind(3, 2, 3, style_dim=5, noise=True, dtype=torch.float64, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    x, latent = torch.randn(2, 3, *[4] * rank).double(), torch.randn(2, 5).double()
    noise = torch.randn(2, 1, *[4 * layer.up // layer.down] * rank).double()

    line = torch.tensor([1, 3, 3, 1]) / 8
    taps = torch.stack(torch.meshgrid(*[line] * rank, indexing="ij")).prod(0)
    expected = definitions.modulated_conv(
        x,
        layer.weight / (3 * 3**rank) ** 0.5,
        latent @ (layer.affine.weight.T / 5**0.5) + layer.affine.bias,
        padding=1,
        resample_filter=taps,
        noise=noise * layer.noise_strength + layer.bias.view(-1, *[1] * rank),
        **options,
    )
    assert_near(layer(x, latent, noise), expected, 1e-12)


@pytest.mark.parametrize("equalized_lr", [True, False])
@pytest.mark.parametrize("demodulate", [True, False])
def test_a_new_layer_keeps_the_signals_size(demodulate, equalized_lr):
    layer = ModulatedConv2d(
        64, 64, 3, 32, demodulate=demodulate, equalized_lr=equalized_lr, padding=0
    )
    output = layer(torch.randn(16, 64, 6, 6), torch.randn(16, 32))
    assert output.var().item() == pytest.approx(1 if demodulate else 2, rel=0.15)  # styles: 1 ± 1
    assert layer.weight.std().item() == pytest.approx(1 if equalized_lr else 1 / 24, rel=0.05)


def test_noise_is_drawn_only_by_layers_that_learn_its_strength():
    x, styles = torch.zeros(2, 3, 40, 40), torch.ones(2, 3)
    plain, noisy = ModulatedConv2d(3, 2, 3), ModulatedConv2d(3, 2, 3, noise=True)
    assert not plain(x, styles).any()
    assert plain(x, styles, torch.ones(40, 40)).eq(1).all()
    assert not noisy(x, styles).any()
    torch.nn.init.constant_(noisy.noise_strength, 3)
    output = noisy(x, styles)
    assert output.std().item() == pytest.approx(3, rel=0.05)
    assert torch.equal(output[:, 0], output[:, 1])
    assert not torch.equal(output[0], output[1])


def test_the_state_dict_has_stylegan2_adas_names():
    layer = ModulatedConv2d(3, 2, 3, style_dim=5, up=2, noise=True)
    assert {name: tuple(value.shape) for name, value in layer.state_dict().items()} == {
        "weight": (2, 3, 3, 3),
        "bias": (2,),
        "noise_strength": (),
        "resample_filter": (4, 4),
        "affine.weight": (3, 5),
        "affine.bias": (3,),
    }
    assert list(ModulatedConv2d(3, 2, (1, 4), bias=False).state_dict()) == ["weight"]


def test_a_layer_built_on_the_meta_device_can_be_reset():
    with torch.device("meta"):
        layer = ModulatedConv2d(3, 2, 3, style_dim=5, up=2)
    layer.to_empty(device="cpu").apply(lambda module: module.reset_parameters())
    assert torch.equal(layer.resample_filter, ModulatedConv2d(3, 2, 3, up=2).resample_filter)
    assert layer(torch.randn(2, 3, 4, 4), torch.randn(2, 5)).isfinite().all()


@pytest.mark.parametrize("mode", ["half", "autocast"])
def test_float16_with_styles_in_the_thousands(mode):
    layer = ModulatedConv2d(16, 4, 3, style_dim=8, up=2).half().float()
    x, latent = torch.randn(2, 16, 5, 5).half(), (torch.randn(2, 8) * 5000).half()
    expected = layer(x.float(), latent.float())
    with torch.autocast("cpu", torch.float16, enabled=mode == "autocast"):
        output = (layer.half() if mode == "half" else layer)(x, latent)
    assert output.dtype == torch.float16
    assert_near(output, expected, 5e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ModulatedConv2d(0, 2, 3), "in_channels must be an integer"),
        (lambda: ModulatedConv2d(3, 2, (3, 3, 3)), "kernel_size must be one integer or 2"),
        (lambda: ModulatedConv2d(3, 2, 0), "kernel_size must be an integer"),
        (lambda: ModulatedConv2d(3, 2, 3, 0), "style_dim must be an integer"),
        (lambda: ModulatedConv1d(3, 2, 3, up=1.5), "ModulatedConv1d: up must be an integer"),
        (lambda: ModulatedConv1d(3, 2, 3, 5)(torch.ones(2, 3, 4), torch.ones(2, 3)), r"\[N, 5\]"),
        (lambda: ModulatedConv3d(3, 2, 3)(torch.ones(2, 3, 4), torch.ones(2, 3)), "3 spatial"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        call()
