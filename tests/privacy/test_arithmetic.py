"""A clipped gradient stays within its bound, whatever the precision and the size of the numbers."""

import threading

import pytest
import torch
from torch import backends, nn
from torch.utils._python_dispatch import TorchDispatchMode

import eachgrad as eg
from eachgrad.kernels import tuned_kernels

aten = torch.ops.aten
FLAGS = [("generic", "all")] + [
    (backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")
]
OLDER_FLAGS = [
    torch.get_float32_matmul_precision,
    lambda: backends.cuda.matmul.allow_tf32,
    lambda: backends.cudnn.allow_tf32,
]
SETTINGS = {
    "default": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "all tf32": lambda: setattr(backends, "fp32_precision", "tf32"),
    "all bf16": lambda: setattr(backends, "fp32_precision", "bf16"),
    "cuda tf32": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "cuda matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "cudnn conv off": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "mkldnn conv": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
}


def flags():
    """What each flag of either generation reads, or None where reading it raises."""
    values = [torch._C._get_fp32_precision_getter(*flag) for flag in FLAGS]
    for read in OLDER_FLAGS:
        try:
            values.append(read())
        except RuntimeError:
            values.append(None)
    return values


@pytest.fixture(autouse=True)
def default_flags():
    before = flags()
    yield
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = before[-1]
    for flag, value in zip(FLAGS, before, strict=False):
        torch._C._set_fp32_precision_setter(*flag, value)


class Accelerator(TorchDispatchMode):
    """Rounds the factors of products and convolutions as far as any backend's flag allows."""

    def __init__(self, on_product=lambda: None):
        super().__init__()
        self.on_product = on_product

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        convolutions = (aten.convolution, aten.convolution_backward)
        if func.overloadpacket in (aten.mm, aten.bmm, *convolutions):
            self.on_product()
            op = "conv" if func.overloadpacket in convolutions else "matmul"
            allowed = [torch._C._get_fp32_precision_getter(b, op) for b in ("cuda", "mkldnn")]
            lost = 16 if "bf16" in allowed else 13 if "tf32" in allowed else 0
            args = [*(rounded(factor, lost) for factor in args[:2]), *args[2:]]
        return func(*args, **(kwargs or {}))


def rounded(tensor, bits):
    if tensor.dtype != torch.float32 or not bits:
        return tensor
    return ((tensor.view(torch.int32) + (1 << bits - 1)) >> bits << bits).view(torch.float32)


def share_of_the_bound(losses, model, bound=1e-3):
    (total,) = eg.clipped_sum(losses, model, bound).grads.values()
    return float(total.double().norm()) / bound


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("setting", SETTINGS)
def test_no_precision_setting_lets_a_record_pass_the_bound(setting, tuned):
    SETTINGS[setting]()
    before = flags()
    # Gram matrices; dense norms beside a sum from the factors; written-out gradients; a product.
    for channels, kernel, size in [(64, 3, 4), (64, 3, 12), (4, 3, 12), (64, 1, 3)]:
        conv = nn.Conv2d(channels, channels, kernel, bias=False)
        x = 1000 + torch.randn(1, channels, size, size)
        with tuned_kernels(tuned), Accelerator():
            y = conv(x) if kernel > 1 else (x.movedim(1, 3) @ conv.weight[..., 0, 0]).movedim(3, 1)
            y = nn.functional.instance_norm(y)
            assert (
                0.98 < share_of_the_bound((y * torch.randn_like(y)).sum((1, 2, 3)), conv) < 1.0001
            )
    assert flags() == before


def linear_gradients():
    layer = nn.Linear(8, 8, bias=False)
    return eg.per_sample(layer(torch.randn(2, 8)).sum(1), layer)


@pytest.mark.parametrize("setting", SETTINGS)
def test_flags_stay_readable_and_come_back_after_an_error(setting):
    SETTINGS[setting]()
    before, inside, grads = flags(), [], linear_gradients()

    def look_and_fail():
        inside.extend(flags())
        raise MemoryError

    with pytest.raises(MemoryError), Accelerator(look_and_fail):
        grads.sum()
    assert not {"tf32", "bf16", "high", "medium", True} & set(inside)
    assert all(now is not None or was is None for was, now in zip(before, inside, strict=True))
    assert flags() == before


def test_flags_that_followed_another_still_do():
    before = flags()
    with backends.flags(fp32_precision="tf32"):
        linear_gradients().sum()
    assert flags() == before


def test_the_last_of_two_threads_puts_the_flags_back():
    torch.set_float32_matmul_precision("medium")
    before, entered, may_leave = flags(), threading.Event(), threading.Event()
    first, second, inside = linear_gradients(), linear_gradients(), []

    def read_first():
        with Accelerator(lambda: (entered.set(), may_leave.wait(30))):
            first.sum()

    def outlast_the_first():
        may_leave.set()
        thread.join(30)
        inside.append(torch.get_float32_matmul_precision())

    thread = threading.Thread(target=read_first)
    # The two modes end out of turn. The outer one puts back torch's own process-wide note of
    # them, which would stop torch 2.10 from compiling in later tests.
    with Accelerator(lambda: None):
        thread.start()
        assert entered.wait(30)
        with Accelerator(outlast_the_first):
            second.sum()
    assert (inside, flags()) == (["highest"], before)


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("positions", [1, 4, 32])
@pytest.mark.parametrize("sizes", [(7e17, 2e-23), (2e-23, 7e17), (1e25, 1e-25), (1e15, 1e15)])
@pytest.mark.parametrize("can_branch", [True, False])
def test_squares_out_of_range_let_no_record_pass(sizes, positions, tuned, can_branch, monkeypatch):
    monkeypatch.setattr("eachgrad.kernels.waiting.mends_exactly", lambda _: can_branch)
    w = torch.zeros(512, 512, requires_grad=True)
    x, g = (torch.full((1, positions, 512), size) for size in sizes)
    with tuned_kernels(tuned):
        assert share_of_the_bound(((x @ w) * g).sum((1, 2)), {"w": w}) < 1.0001


def test_clipping_refuses_batch_statistics():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(5, 3)
    with pytest.raises(eg.SamplesInteract, match=r"BatchNorm.*whole batch.*eval mode"):
        eg.clipped_sum(model(x).square().sum(1), model, 1.0)
    assert eg.clipped_sum(model.eval()(x).square().sum(1), model, 1.0).norms.isfinite().all()
