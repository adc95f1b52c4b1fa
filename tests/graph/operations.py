"""Calls of torch's operations. Each gets ``t``, which makes a differentiable tensor of any shape.

Most sizes are 3 or 6, and the tests use three samples, so that no size says where the batch is.
"""

import torch
import torch.nn.functional as F
from torch.nn.utils import rnn

ORDER = torch.tensor([2, 0, 1])
IDS = torch.tensor([[1, 1, 4], [0, 2, 1], [5, 5, 5]])
MASK = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 0]]).bool()
CLASSES = IDS % 3
GROUPS = torch.tensor([2, 0, 2, 2, 1, 0])
SIZES = torch.tensor([2, 1, 3])
SORTED = GROUPS.sort().values
ONES = torch.ones(3, dtype=torch.float64)


def changed(tensor, change):
    """Change a copy of ``tensor`` in place, through whichever view ``change`` takes."""
    copy = tensor * 1
    change(copy)
    return copy


def bag(t, mode, **options):
    offsets = torch.tensor([0, 2, 2, 5, 6, 6])
    return F.embedding_bag(IDS.flatten(), t(6, 3), offsets, mode=mode, **options)


def input_gradient(function, x):
    return torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)[0]


UNARY = """
    abs acos asin asinh atan atanh cos cosh digamma erf erfc erfinv exp exp2 expm1 frac lgamma log
    log10 log1p log2 logit nan_to_num neg reciprocal relu rsqrt sigmoid sin sinc sinh sqrt tan tanh
    tril triu clone
"""
ACTIVATIONS = """
    celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish silu softplus selu
"""
BINARY = """
    add sub mul div pow atan2 hypot maximum minimum fmax fmin logaddexp copysign xlogy remainder
    rsub max min
"""
REDUCTIONS = "sum nansum mean prod amax amin var std logsumexp"
WITH_INDICES = "max min median mode var_mean std_mean sort cummax cummin"
ALONG = "softmax log_softmax cumsum cumprod logcumsumexp"

# With the samples on dimension 0 of the result, none of these needs a probe.
DERIVED = {
    **{n: lambda t, n=n: getattr(torch, n)(t(3, 3, 3)) for n in UNARY.split()},
    **{n: lambda t, n=n: getattr(F, n)(t(3, 3)) for n in ACTIVATIONS.split()},
    **{n: lambda t, n=n: getattr(torch, n)(t(3, 1, 3), t(3, 3)) for n in BINARY.split()},
    **{n: lambda t, n=n: getattr(torch, n)(t(3, 3, 3), -2) for n in REDUCTIONS.split()},
    **{
        f"{n} dim": lambda t, n=n: getattr(torch, n)(t(3, 3, 3), 1)[0] for n in WITH_INDICES.split()
    },
    **{n: lambda t, n=n: getattr(torch, n)(t(3, 3, 3), -1) for n in ALONG.split()},
    "sum first": lambda t: t(3, 3, 3, 3).sum((0, 2)),
    "sum keepdim": lambda t: t(3, 3, 3).sum(1, keepdim=True),
    "vector norm": lambda t: t(3, 3, 3).norm(dim=0),
    "topk": lambda t: t(3, 6, 3).topk(3, 1)[0],
    "glu": lambda t: F.glu(t(3, 6, 3), 1),
    "fft": lambda t: torch.fft.irfft(torch.fft.rfft(t(3, 3, 6)) * t(4)),
    "complex": lambda t: torch.view_as_real(torch.view_as_complex(t(3, 3, 2)) * 1j),
    "add alpha": lambda t: torch.add(t(3, 3), t(3), alpha=3) - torch.sub(t(3), t(3, 3), alpha=2),
    "scalars": lambda t: t(3, 3) * t() + t(1, 1) / t(3, 3) + t(3, 3) / t(3),
    "addcmul": lambda t: torch.addcmul(t(3), t(3, 3), t(3), value=2),
    "addcmul first": lambda t: torch.addcmul(t(3, 3), t(3), t(3, 3), value=2),
    "lerp": lambda t: torch.lerp(t(3, 3), t(3), t(3, 1)),
    "where": lambda t: torch.where(MASK, t(3, 3), t(3)),
    "masked_fill": lambda t: t(3, 3).masked_fill(MASK, t()),
    "clamp": lambda t: t(3, 3).clamp(t(3), t(3, 1) + 0.2),
    "prelu": lambda t: F.prelu(t(3, 3, 3) - 0.5, t(3)),
    "dropout": lambda t: F.dropout(t(3, 3), 0.2),
    "reshape": lambda t: t(6, 3, 3).reshape(3, 6, 3),
    "squeeze": lambda t: t(3, 1, 3).squeeze(1)[None].squeeze(),
    "t": lambda t: t(3, 3).T,
    "transpose": lambda t: t(3, 3, 3).transpose(0, -1),
    "permute": lambda t: t(3, 3, 3).permute(1, -1, 0),
    "select": lambda t: t(3, 3, 3)[1] + t(3, 3, 3)[:, -1],
    "unbind": lambda t: t(3, 3, 3).unbind(1)[2],
    "stack": lambda t: torch.stack([t(3, 3), t(3, 3), t(3, 3)], 1),
    "cat": lambda t: torch.cat([t(3, 2), t(3, 1)], -1),
    "cat of batches": lambda t: torch.cat([t(3, 3), t(6, 3)]).view(3, 3, 3).transpose(0, 1),
    "slice": lambda t: t(3, 6, 3)[:, 1::2],
    "slice of batches": lambda t: t(6, 3)[-3:],
    "split": lambda t: t(3, 6).split([2, 3, 1], 1)[1],
    "chunk of batches": lambda t: torch.mul(*t(6, 3).chunk(2)),
    "expand": lambda t: t(3, 1).expand(3, 3, 3) * t(3, 3, 3),
    "repeat": lambda t: t(2, 3).repeat(3, 3, 1),
    "repeat tiles": lambda t: t(2, 3).repeat(3, 1),
    "repeat batch": lambda t: t(3, 3).repeat(1, 2),
    "flip": lambda t: t(3, 3, 3).flip(1),
    "roll": lambda t: t(3, 3, 3).roll(1, -1),
    "unfold": lambda t: t(3, 5, 3).unfold(1, 3, 1),
    "diagonal": lambda t: t(3, 3, 3, 3).diagonal(0, 0, 2),
    "pad": lambda t: F.pad(t(3, 3, 3), (1, -1, 0, 3)),
    "reflect": lambda t: F.pad(t(3, 3, 4, 4), (1, 1, 2, 0), "reflect"),
    "replicate": lambda t: F.pad(t(3, 3, 4), (1, 1), "replicate"),
    "circular": lambda t: F.pad(t(3, 3, 4), (1, 1), "circular"),
    "gather": lambda t: t(3, 3).gather(1, CLASSES),
    "scatter": lambda t: t(3, 6).scatter_add(1, IDS, t(3, 3)),
    "index_select": lambda t: t(3, 3, 3).index_select(1, ORDER),
    "index_add": lambda t: t(3, 3).index_add(1, ORDER, t(3, 3)),
    "index inside": lambda t: t(3, 6, 3)[:, IDS],
    "index own row": lambda t: t(3, 3, 3)[torch.arange(3), ORDER],
    "index own row apart": lambda t: t(3, 3, 3, 3)[:, ORDER, :, torch.arange(3)],
    "index mask": lambda t: t(3, 3, 3)[:, MASK],
    "embedding": lambda t: F.embedding(IDS, t(6, 3)),
    "bag sum": lambda t: bag(t, "sum", per_sample_weights=torch.rand(9).double()),
    "bag mean": lambda t: bag(t, "mean", padding_idx=1),
    "bag max": lambda t: bag(t, "max", padding_idx=1),
    "bag last offset": lambda t: F.embedding_bag(
        IDS.flatten(), t(6, 3), torch.tensor([0, 2, 7, 9]), include_last_offset=True
    ),
    "mm": lambda t: t(3, 3) @ t(3, 3),
    "addmm": lambda t: torch.addmm(t(3), t(6, 3), t(3, 3), beta=2, alpha=3),
    "bmm": lambda t: t(3, 3, 3) @ t(3, 3, 3),
    "baddbmm": lambda t: torch.baddbmm(t(6, 1), t(3, 6, 3), t(3, 3, 6), beta=2, alpha=3),
    "mv": lambda t: t(3, 3) @ t(3),
    "addmv": lambda t: torch.addmv(t(1), t(6, 3), t(3), beta=2, alpha=3),
    "einsum": lambda t: torch.einsum("nhd,hde->nhe", t(3, 3, 3), t(3, 3, 3)),
    "conv": lambda t: F.conv2d(t(6, 3, 4, 4), t(3, 3, 2, 2), t(3)),
    "conv groups": lambda t: F.conv1d(t(3, 6, 4), t(3, 2, 2), t(3), groups=3),
    "conv transposed": lambda t: F.conv_transpose1d(t(3, 3, 2), t(3, 2, 2), t(6), groups=3),
    "max pool": lambda t: F.max_pool2d(t(3, 3, 6, 6), 2),
    "max pool 1d": lambda t: F.max_pool1d(t(3, 3, 6), 2),
    "avg pool": lambda t: F.avg_pool3d(t(3, 3, 3, 6, 6), (1, 2, 2)),
    "adaptive pool": lambda t: F.adaptive_avg_pool2d(t(3, 3, 5, 4), 3),
    "unbatched pool": lambda t: F.adaptive_max_pool2d(t(3, 5, 4), 3),
    "nearest": lambda t: F.interpolate(t(3, 3, 2, 2), 3),
    "bilinear": lambda t: F.interpolate(t(3, 3, 2, 2), 3, mode="bilinear"),
    "bicubic": lambda t: F.interpolate(t(3, 3, 2, 2), 3, mode="bicubic"),
    "trilinear": lambda t: F.interpolate(t(3, 3, 2, 2, 2), 3, mode="trilinear"),
    "pixel shuffle": lambda t: F.pixel_shuffle(t(3, 12, 3, 3), 2),
    "im2col": lambda t: F.fold(F.unfold(t(3, 3, 3, 3), 2), 3, 2),
    "grid sample": lambda t: F.grid_sample(t(3, 3, 3, 3), t(3, 3, 3, 2), align_corners=True),
    "group norm": lambda t: F.group_norm(t(6, 6, 3), 3, t(6), t(6)),
    "group norm flat": lambda t: F.group_norm(t(3, 6), 1, t(6), t(6)),
    "layer norm": lambda t: F.layer_norm(t(3, 3, 3, 3), (3, 3), t(3, 3), t(3, 3)),
    "rms norm": lambda t: F.rms_norm(t(3, 3, 3), (3,), t(3)),
    "instance norm": lambda t: F.instance_norm(t(3, 3, 3), weight=t(3), bias=t(3)),
    "batch norm": lambda t: F.batch_norm(t(3, 3, 3), ONES / 2, ONES * 2, t(3), t(3)),
    "attention": lambda t: F.scaled_dot_product_attention(*(t(3, 3, 3, 3) for _ in range(3))),
    "attention bias": lambda t: F.scaled_dot_product_attention(
        t(3, 3, 3, 3), t(3, 3, 3, 3), t(3, 3, 3, 3), t(3, 3, 3)
    ),
    "cross entropy": lambda t: F.cross_entropy(t(3, 3), ORDER, reduction="none"),
    "pixel entropy": lambda t: F.cross_entropy(
        t(3, 3, 3), CLASSES, reduction="none", label_smoothing=0.1
    ),
    "margin": lambda t: F.multi_margin_loss(t(3, 3), ORDER, reduction="none"),
    "mse": lambda t: F.mse_loss(t(3, 3), t(3, 3), reduction="none"),
    "huber": lambda t: F.huber_loss(t(3, 3), t(3, 3), reduction="none"),
    "bce": lambda t: F.binary_cross_entropy(t(3, 3), t(3, 3), reduction="none"),
    "ctc": lambda t: F.ctc_loss(
        t(6, 3, 6).log_softmax(2), IDS[:, :2].clamp(min=1), [6] * 3, [2] * 3, reduction="none"
    ),
    "relu_ on a view": lambda t: (t(9, 3) * 1).view(3, 3, 3).relu_(),
    "leaky_relu_ on a view": lambda t: F.leaky_relu_((t(3, 3, 3) - 0.5).permute(1, 2, 0)[:, None]),
    "add_ on a view": lambda t: (t(9, 3) * 1).view(3, 3, 3).add_(t(3, 1, 3)),
    "assign": lambda t: changed(t(3, 3, 3), lambda x: x[:, 1].copy_(t(3, 3))),
    "mul_ transposed": lambda t: changed(t(3, 3, 3), lambda x: x.permute(2, 0, 1).mul_(t(3, 3))),
    "conv twice": lambda t: input_gradient(
        lambda x: F.conv2d(x, t(3, 3, 2, 2), t(3), stride=(1, 2)).tanh(), t(3, 3, 3, 6) * 1
    ),
    "transposed conv twice": lambda t: input_gradient(
        lambda x: F.conv_transpose1d(x, t(3, 3, 2), stride=2), t(3, 3, 3) * 1
    ),
    "mlp twice": lambda t: input_gradient(
        lambda x: F.gelu(F.leaky_relu(x @ t(3, 3))).softmax(1)[:, 1:], t(3, 3) * 1
    ),
    "pool twice": lambda t: input_gradient(
        lambda x: F.avg_pool2d(F.max_pool2d(x, 2), 2), t(3, 3, 4, 4) * 1
    ),
    "group norm twice": lambda t: input_gradient(
        lambda x: F.group_norm(x, 3, t(6), t(6)), t(3, 6, 3) * 1
    ),
    "layer norm twice": lambda t: input_gradient(
        lambda x: F.layer_norm(x, (3,), t(3), t(3)), t(3, 3, 3) * 1
    ),
}

# These move the samples, or give them uneven parts. None needs a probe either.
ROUTED = {
    "flip samples": lambda t: t(3, 3).flip(0),
    "roll samples": lambda t: t(3, 3).roll(1, 0),
    "roll flat": lambda t: t(3, 3).roll(1),
    "shifted slice": lambda t: t(6, 3)[1:4],
    "strided slice": lambda t: t(6, 3)[::2],
    "uneven cat": lambda t: torch.cat([t(1, 3), t(3, 3), t(2, 3)]),
    "cat with constants": lambda t: torch.cat(
        [ONES[None], t(2, 3), ONES[None], t(1, 3), ONES[None]]
    ),
    "uneven split": lambda t: t(6, 3).split([1, 3, 2])[1],
    "stack of samples": lambda t: torch.stack([t(3), t(3), t(3)]),
    "loop of slices": lambda t: torch.cat([x.softmax(0).sum(0)[None] for x in t(7, 3).split(3)]),
    "loop of rows": lambda t: torch.stack([x.cumsum(0) for x in t(3, 3)]),
    "loop of crops": lambda t: (lambda x: torch.stack([x[n, n:, 1].sum() for n in range(3)]))(
        t(3, 3, 3)
    ),
    "loop of columns": lambda t: (lambda x: torch.stack([x[n:, n].sum(0) for n in range(3)]))(
        t(3, 3, 3)
    ),
    "loop of masks": lambda t: (lambda x: torch.stack([x[n == GROUPS].sum(0) for n in range(3)]))(
        t(6, 3)
    ),
    "shifting pad": lambda t: F.pad(t(3, 3), (0, 0, 1, -1)),
    "repeat uneven": lambda t: t(3, 3).repeat(2, 2)[[0, 4, 2]],
    "reorder": lambda t: t(3, 3)[ORDER],
    "gather samples": lambda t: t(6, 3).gather(0, ORDER[:, None].expand(3, 2)),
    "take": lambda t: t(3, 3).take(2 * ORDER),
    "mask rows": lambda t: t(3, 3, 3)[MASK],
    "masked_select": lambda t: t(3, 3).masked_select(MASK),
    "masked_scatter": lambda t: t(3, 3).masked_scatter(MASK, t(7)),
    "two indices": lambda t: t(3, 6, 3)[ORDER, IDS[0]],
    "index_put": lambda t: t(3, 3).index_put((ORDER[:2],), t(2, 3)),
    "index_put nowhere": lambda t: t(3, 3).index_put((ORDER[:0],), t(1)),
    "index_put mask": lambda t: t(3, 3, 3).index_put((MASK,), t(6, 3), accumulate=True),
    "index_put inside": lambda t: changed(t(3, 6), lambda x: x.__setitem__((..., ORDER), t(3, 1))),
    "index_add rows": lambda t: t(3, 3).index_add(0, GROUPS, t(6, 3)),
    "index_copy rows": lambda t: t(3, 3).index_copy(0, ORDER[:2], t(2, 3)),
    "index_fill rows": lambda t: t(3, 3).index_fill(0, ORDER[:1], 1.0),
    "scatter_add rows": lambda t: t(3, 3).scatter_add(0, GROUPS[:, None].expand(6, 3), t(6, 3)),
    "scatter max": lambda t: t(3, 3).scatter_reduce(
        0, GROUPS[:, None].repeat(1, 3), t(6, 3), "amax"
    ),
    "segment lengths": lambda t: torch.segment_reduce(t(6, 3), "max", lengths=SIZES),
    "segment offsets": lambda t: torch.segment_reduce(
        t(6, 3), "mean", offsets=torch.tensor([0, 3, 4, 6])
    ),
    "repeat_interleave": lambda t: t(3, 3).index_add(
        0, SORTED, t(3, 3).repeat_interleave(SIZES, 0)
    ),
    "pad_sequence": lambda t: rnn.pad_sequence(t(6, 3).split(SIZES.tolist()), batch_first=True),
    "pack and unpack": lambda t: rnn.pad_packed_sequence(
        rnn.pack_padded_sequence(t(3, 3, 3), SIZES, enforce_sorted=False), batch_first=True
    )[0],
    "assign a sample": lambda t: changed(t(3, 3), lambda x: x[1].copy_(t(3))),
    "assign shifted": lambda t: changed(t(6, 3), lambda x: x[1:4].mul_(t(3, 3))),
    "as_strided": lambda t: t(4, 3).as_strided((3, 3), (3, 1), 1),
    "bag weights": lambda t: bag(t, "sum", per_sample_weights=t(9)),
}

# These mix the samples, or hide where they go.
PROBED = {
    "split dimension": lambda t: t(2, 3).T.reshape(2, 3).T,
    "table": lambda t: t(6, 3, 2)[IDS - 6],
    "select rows": lambda t: t(6, 3).index_select(0, IDS.flatten()),
    "training batch norm": lambda t: F.batch_norm(t(3, 3, 3), None, None, t(3), t(3), True),
    "softmax over samples": lambda t: t(3, 3).softmax(0),
    "with its transpose": lambda t: (lambda x: x * x.T)(t(3, 3)),
    "pairs": lambda t: (t(3, 3) @ t(3, 3).T).diagonal(),
    "cumsum_ on a view": lambda t: (t(9, 3) * 1).view(3, 3, 3).cumsum_(0),
    "overlapping": lambda t: t(9).as_strided((3, 3), (2, 1)),
    "inverse": lambda t: torch.linalg.inv(t(3, 3, 3) + 2 * torch.eye(3)),
    "bilinear layer": lambda t: F.bilinear(t(3, 3), t(3, 3), t(3, 3, 3), t(3)),
}
