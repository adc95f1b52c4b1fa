"""What a model may do between its layers: exact and still split, or gathered with a warning."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import eachgrad as eg
from eachgrad.parallel import GatherWarning
from tests.parallel.models import Then
from tests.parallel.oracle import assert_matches_one_process, no_gathering, randn, sharded_copy

pytestmark = pytest.mark.ranks(3)  # one of which has a neighbour on each side

SHAPE = (2, 6, 13, 5)


def table(*shape):
    return torch.arange(torch.Size(shape).numel()).double().cos().view(shape)


def labels():
    return torch.arange(130).view(2, 13, 5) % 6


def resize(**options):
    return lambda x: F.interpolate(x, **options)


def written_in_place(x):
    y = x * 2
    y += x.sigmoid()
    y[:, :, :, 1:].mul_(3)
    return F.relu_(y.clamp_(max=1))


def set_row(x):
    x[:, :, 7] = 1
    return x


def add_to_whole(x):
    total = torch.zeros(x.shape, dtype=x.dtype)
    total += x
    return total


# These stay split whether rows or channels are.
ANY_SPLIT = {
    "arithmetic": lambda x: (2 - x) * x / (1 + x**2) + 2**x - (-x).abs() + 1 / (2 + x.cos()),
    "broadcasts": lambda x: table(3, 1, 1, 1, 1) * x + table(13, 1) - table(6, 1, 1) * table(5),
    "activations": lambda x: F.gelu(x) + F.elu(x) + F.softplus(x) + F.mish(x) + F.hardtanh(x),
    "more activations": lambda x: F.logsigmoid(x) + F.prelu(x, table(6)) + F.threshold(x, 0, 2),
    "choices": lambda x: torch.where(x > 0, x, 0.5).max(table(*SHAPE)).masked_fill(~(x < 1), 2),
    "casts": lambda x: (x > 0).to(x) * x.type_as(x).clone().contiguous() + torch.ones_like(x),
    "in place": written_in_place,
    "dropout": lambda x: F.dropout2d(F.dropout(x, 0.3), 0.3) + torch.randn_like(x),
    "sums": lambda x: x.sum((1, 2), keepdim=True) + x.mean() + x.mean(-1, keepdim=True),
    "extremes": lambda x: x.amax((1, 2)) + x.max() + x.min(3).values.sum() + x.prod(2).sum(1),
    "reduce": lambda x: eg.parallel.reduce(x, (1, 2), "prod") + eg.parallel.reduce(x, (0, 1, 2)),
    "moments": lambda x: x.var((1, 2)) + x.std((1, 2), False) + sum(torch.var_mean(x, (1, 2))),
    "norms": lambda x: F.normalize(x) / x.norm(dim=(1, 2), keepdim=True) * (x > -9).all(),
    "softmax": lambda x: x.softmax(1) + F.log_softmax(x, dim=2) + x.cumsum(3),
    "layer norm": lambda x: F.layer_norm(x, SHAPE[2:], table(13, 5)) + F.layer_norm(x, [5]),
    "instance norm": lambda x: F.instance_norm(x, weight=table(6)),
    "frozen batch norm": lambda x: F.batch_norm(x, table(6), table(6) + 2, table(6)),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "dilated max pool": lambda x: F.max_pool2d(x, 2, 1, 1, 2),
    "avg pool": lambda x: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True, count_include_pad=False),
    "3d pool": lambda x: F.avg_pool3d(x[..., None], (5, 1, 1), 1, (2, 0, 0)),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, (5, None)) + F.adaptive_avg_pool2d(x, 1),
    "nearest": resize(scale_factor=2),
    "nearest exact": resize(size=(9, 7), mode="nearest-exact"),
    "bilinear": resize(scale_factor=1.7, mode="bilinear"),
    "aligned corners": resize(scale_factor=2, mode="bilinear", align_corners=True),
    "bicubic": resize(size=(20, 4), mode="bicubic"),
    "antialiased": resize(size=(6, 3), mode="bilinear", antialias=True),
    "trilinear": lambda x: F.interpolate(x[..., None], scale_factor=2, mode="trilinear"),
    "padding": lambda x: F.pad(F.pad(x, (1, 0, 3, -1, 1, 1), value=2), (1, 1, 2, 4), "reflect"),
    "slices": lambda x: x[:, 1:, 2:-1:2, None] + x[..., 3, 0].sum() + x.narrow(2, -4, 3).sum(),
    "chunks": lambda x: sum(x.chunk(2, 1)) + x.split([4, 9], 2)[1].sum() + x.unbind(3)[1].sum(),
    "joins": lambda x: torch.cat([torch.cat([x, table(*SHAPE), x], 1)] * 2, 2),
    "one row": lambda x: torch.cat([x, x[:, 4:5].sin(), x[:, :2] > 0], 1).sum() * x[:, :, 7],
    "short join": lambda x: torch.cat([x[:, :, 5:6].sin(), x], 2),
    "stack": lambda x: torch.stack([x, table(*SHAPE)], 1),
    "flip and roll": lambda x: x.flip(1, 2) * x.roll((1, 5, 2), (1, 2, 3)),
    "views": lambda x: x.flatten(2).unflatten(2, (13, 5)).permute(3, 2, 0, 1).mT.unsqueeze(0),
    "repeats": lambda x: x[None].expand(2, *SHAPE).repeat(2, 1, 1, 1, 2).repeat_interleave(2, 3),
    "linear": lambda x: F.linear(F.linear(x.movedim(1, -1), table(13, 6), table(13)), table(4, 13)),
    "products": lambda x: x.mT @ x + torch.einsum("nchw,hv->ncvw", x, table(13, 5)),
    "losses": lambda x: F.mse_loss(x, table(*SHAPE)) + F.l1_loss(x, x.cos(), reduction="none"),
    "mask loss": lambda x: F.binary_cross_entropy_with_logits(x, table(*SHAPE), reduction="sum"),
    "depthwise": lambda x: F.conv2d(x, table(12, 1, 3, 3), table(12), groups=6),
    "checkpoint": lambda x: checkpoint(
        lambda x: F.conv2d(x.tanh(), table(6, 6, 3, 3)).sin(), x, use_reentrant=False
    ),
}
ROWS_SPLIT = {
    "cross entropy": lambda x: F.cross_entropy(x, labels(), table(6) + 2, ignore_index=3),
    "soft labels": lambda x: F.cross_entropy(x, table(*SHAPE).softmax(1), label_smoothing=0.1),
    "pixel shuffle": lambda x: F.pixel_shuffle(F.pixel_unshuffle(x[:, :, 1:, 1:], 2).sin(), 2),
    "groups as batch": lambda x: F.conv2d(x.reshape(1, 12, 13, 5), table(4, 6, 3, 3), groups=2),
}
GATHERED = {
    "cumsum": lambda x: x.cumsum(2),
    "flatten": lambda x: x.flatten(1),
    "sort": lambda x: x.sort(2).values,
    "fft_rfft2": lambda x: torch.fft.rfft2(x).abs(),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "__getitem__": lambda x: x[:, :, [3, 1]],
    "__setitem__": set_row,
    "add_": add_to_whole,
}


def after_convolution(function):
    return Then(nn.Conv2d(6, 6, 1), function)


@pytest.mark.parametrize("name", ANY_SPLIT)
def test_stays_split(mesh, name):
    for split in ("height", "out_channels"):
        with no_gathering():
            assert_matches_one_process(
                mesh, after_convolution(ANY_SPLIT[name]), split, randn(*SHAPE)
            )


@pytest.mark.parametrize("name", ROWS_SPLIT)
def test_stays_split_by_rows(mesh, name):
    with no_gathering():
        assert_matches_one_process(
            mesh, after_convolution(ROWS_SPLIT[name]), "height", randn(*SHAPE)
        )


@pytest.mark.parametrize("name", GATHERED)
def test_is_gathered_with_a_warning_that_names_it(mesh, name):
    with pytest.warns(GatherWarning, match=f"^{name} cannot run"):
        assert_matches_one_process(mesh, after_convolution(GATHERED[name]), "height", randn(*SHAPE))


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


def write_to_view(x):
    x[:, :, 2:].zero_()
    return x


def write_to_base(x):
    view = x.flatten(1)
    x += 1
    return view


REFUSED = {
    "identity function": (Reverse.apply, "custom autograd.Function"),
    "custom function": (Rounded.apply, "custom autograd.Function"),
    "reentrant checkpoint": (lambda x: checkpoint(F.silu, x, use_reentrant=True), "use_reentrant"),
    "hook": (lambda x: x.register_hook(print), "register_hook cannot"),
    "write to a view": (write_to_view, "in-place"),
    "write to its base": (write_to_base, "in-place"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(mesh, name):
    function, message = REFUSED[name]
    model = sharded_copy(after_convolution(function), mesh, "height")
    with pytest.raises(eg.EachgradError, match=message):
        model(torch.randn(SHAPE))
    if message == "in-place":
        with pytest.raises(eg.EachgradError, match=message), torch.inference_mode():
            model(torch.randn(SHAPE))
