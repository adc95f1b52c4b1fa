"""The layers of `eachgrad.nn`, forward and backward, beside stock PyTorch.

`python -m benchmarks.bench_layers modulated` runs one table.
"""

import copy
import sys

import torch
import torch.nn.functional as F

import eachgrad as eg
from benchmarks import workloads
from benchmarks.timing import interleaved

FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
GROUP_NORM_SHAPES = [(16, 32, 64, 64), (2, 320, 64, 64), (16, 128, 16, 16), (16, 512, 4, 4)]
STANDARDISED_SHAPES = [(16, 64, 32, 32), (16, 256, 8, 8), (16, 512, 4, 4)]
MODULATED_SHAPES = [
    (16, 512, 4, 4),
    (16, 512, 8, 8),
    (8, 256, 16, 16),
    (8, 256, 32, 32),
    (4, 128, 64, 64),
    (4, 64, 128, 128),
]


def forward_and_backward(function, inputs, grad):
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def name_of(shape):
    return "×".join(map(str, shape))


def group_norm_contenders(shape, memory_format):
    x, grad = (torch.randn(shape).contiguous(memory_format=memory_format) for _ in range(2))
    inputs = [t.requires_grad_() for t in (x, torch.randn(shape[1]), torch.randn(shape[1]))]
    destination = torch.empty_like(grad)

    def stock(x, weight, bias):
        return F.silu(F.group_norm(x, 32, weight, bias))

    def ours(x, weight, bias):
        return eg.nn.functional.group_norm(x, 32, weight, bias, activation="silu")

    return {
        "stock": forward_and_backward(stock, inputs, grad),
        "eachgrad": forward_and_backward(ours, inputs, grad),
        "copy": lambda: destination.copy_(grad),
    }


def group_norm_table():
    print("GroupNorm (32 groups) + SiLU: time over stock PyTorch's (target: 0.6 at 64×64)")
    print(f"{'input':30}{'eachgrad':>18}{'stock ms':>10}{'eachgrad ms':>13}{'one copy ms':>13}")
    for shape in GROUP_NORM_SHAPES:
        for layout, memory_format in FORMATS.items():
            results = interleaved(group_norm_contenders(shape, memory_format), rounds=41)
            stock, ours, copied = (1e3 * result.seconds for result in results.values())
            label = f"{name_of(shape)} {layout}"
            print(f"{label:30}{results['eachgrad']!s:>18}{stock:10.2f}{ours:13.2f}{copied:13.2f}")


def usual_formula(x, weight, styles):
    """As StyleGAN2 trains: the coefficients come from an [N, out, in, k, k] tensor."""
    modulated = weight * styles[:, None, :, None, None]
    coefficients = (modulated.square().sum((2, 3, 4)) + 1e-8).rsqrt()
    return F.conv2d(x * styles[..., None, None], weight, padding=1) * coefficients[..., None, None]


def modulated_contenders(shape):
    batch, channels = shape[:2]
    sizes = [shape, (channels, channels, 3, 3), (batch, channels)]
    inputs = [torch.randn(size, requires_grad=True) for size in sizes]
    grad = torch.randn(shape)

    def bare(x, weight):
        return F.conv2d(x, weight, padding=1)

    def ours(x, weight, styles):
        return eg.nn.functional.modulated_conv(x, weight, styles, padding=1)

    return {
        "bare": forward_and_backward(bare, inputs[:2], grad),
        "eachgrad": forward_and_backward(ours, inputs, grad),
        "usual": forward_and_backward(usual_formula, inputs, grad),
    }


def modulated_table():
    print("Modulated 3×3 convolution: time over a bare convolution's (target: 1.5)")
    print(f"{'input':16}{'eachgrad':>18}{'usual formula':>22}{'bare ms':>10}")
    for shape in MODULATED_SHAPES:
        bare, ours, usual = interleaved(modulated_contenders(shape), rounds=7, warmups=1).values()
        print(f"{name_of(shape):16}{ours!s:>18}{usual!s:>22}{1e3 * bare.seconds:10.1f}")


def private_step(model, losses):
    return lambda: eg.clipped_sum(losses(model), model, 1.0)


def private_table():
    print("Forward pass and clipped sum: time over the named baseline's")
    unet = workloads.unet()

    def unet_losses(model):
        return unet.losses(model(unet.inputs), unet.targets)

    models = {"stock": unet.model, "ours": eg.nn.replace_group_norm(copy.deepcopy(unet.model))}
    results = interleaved({name: private_step(m, unet_losses) for name, m in models.items()}, 7, 1)
    print(f"{'UNet with replace_group_norm, over the same without':62}{results['ours']}")
    for shape in STANDARDISED_SHAPES:
        ratio = interleaved(standardised_contenders(shape), 7, 1)["private"]
        print(f"{f'WSConv2d at {name_of(shape)}, over its plain step':62}{ratio}")


def standardised_contenders(shape):
    layer = eg.nn.WSConv2d(shape[1], shape[1], 3, padding=1)
    x = torch.randn(shape).relu()

    def losses(model):
        return model(x).square().mean((1, 2, 3))

    return {
        "plain": lambda: torch.autograd.grad(losses(layer).sum(), list(layer.parameters())),
        "private": private_step(layer, losses),
    }


TABLES = {"group_norm": group_norm_table, "modulated": modulated_table, "private": private_table}

if __name__ == "__main__":
    torch.manual_seed(0)
    print(
        f"Forward and backward in float32 on {torch.get_num_threads()} threads, median (quartiles)"
    )
    for table in sys.argv[1:] or TABLES:
        print()
        TABLES[table]()
