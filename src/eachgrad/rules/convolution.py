"""Convolution and transposed convolution, in one to three dimensions."""

from torch import Tensor

from eachgrad.forms import Form, Patches
from eachgrad.kernels.convolution import Geometry
from eachgrad.rules.broadcast import over_channels
from eachgrad.rules.registry import rule
from eachgrad.rules.site import Site

_SETTINGS = ["stride", "padding", "dilation", "groups", "transposed"]


def _patches(site: Site, inputs: Tensor, output_grads: Tensor) -> Form:
    geometry = Geometry.of(site.shape, *map(site.saved, _SETTINGS[:-1]))
    # A transposed convolution is the input gradient of an ordinary one, so the roles swap.
    if site.saved("transposed"):
        inputs, output_grads = output_grads, inputs
    gradient = int(output_grads is site.narrow_grad)
    return Patches(site.by_sample(inputs), site.by_sample(output_grads), geometry, gradient)


@rule("ConvolutionBackward0", 1, reads=["input", *_SETTINGS])
def weight(site: Site) -> Form:
    return _patches(site, site.narrow("input"), site.narrow_grad)


@rule("ConvolutionBackward0", 2)
def bias(site: Site) -> Form:
    return over_channels(site, site.narrow_grad)


def _input_gradient_only(site: Site) -> bool:
    return site.along(0) and site._layouts.keys() == {0}


@rule(
    "ConvolutionBackwardBackward0", 2, when=_input_gradient_only, reads=["grad_output", *_SETTINGS]
)
def weight_in_gradient_penalty(site: Site) -> Form:
    return _patches(site, site.narrow_grad, site.narrow("grad_output"))
