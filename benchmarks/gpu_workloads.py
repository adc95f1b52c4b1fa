"""Workloads at the sizes that people train on a GPU. Data and weights are random.

A name ending in `_bf16` runs under bfloat16 autocast. The others are float32 with torch's defaults,
under which cuDNN convolves in TF32. Each has a small twin, for a rehearsal on the CPU.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.workloads import AttentionBlock, Workload, class_losses, cnn, mask_losses, unet


class Autocast(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.net(x).float()


class Logits(nn.Module):
    """Gives each row its own positions, which the hook-based peers need."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return self.net(input_ids=tokens, position_ids=positions.contiguous()).logits


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return each.view_as(labels).mean(1)


def text(net: nn.Module, batch: int, length: int, vocabulary: int) -> Workload:
    tokens, labels = torch.randint(vocabulary, (2, batch, length))
    return Workload(Logits(net.train()), tokens, labels, token_losses)


def gpt2(batch: int, length: int, tied: bool = True, **size: int) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(use_cache=False, tie_word_embeddings=tied, **size)
    return text(GPT2LMHeadModel(config), batch, length, config.vocab_size)


def llama_lora(batch: int, length: int, layers: int = 22, scale: int = 32) -> Workload:
    """1.1 B frozen parameters in bfloat16, with rank-16 adapters on every projection."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=64 * scale,
        intermediate_size=176 * scale,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        vocab_size=1000 * scale,
        use_cache=False,
    )
    adapters = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    net = get_peft_model(LlamaForCausalLM(config).bfloat16(), adapters)
    return text(net, batch, length, config.vocab_size)


class VisionTransformer(nn.Module):
    """ViT-B/16 (Dosovitskiy et al. 2021): 86.6 M parameters at its full size."""

    def __init__(self, pixels: int, width: int, depth: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.places = nn.Parameter(0.02 * torch.randn(1, (pixels // 16) ** 2 + 1, width))
        self.blocks = nn.Sequential(*(AttentionBlock(width, width // 64) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], dim=1)
        return self.head(self.norm(self.blocks(x + self.places))[:, 0])


def normalised(width_in: int, width: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(width_in, width, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.GroupNorm(32, width)]


class Bottleneck(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        first, second = normalised(width_in, width, 1), normalised(width, width, 3, stride)
        last = normalised(width, 4 * width, 1)
        self.body = nn.Sequential(*first, nn.ReLU(), *second, nn.ReLU(), *last)
        changes = stride > 1 or width_in != 4 * width
        self.skip = nn.Sequential(*normalised(width_in, 4 * width, 1, stride) if changes else ())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def resnet(depths: tuple[int, ...]) -> nn.Module:
    """With (3, 4, 6, 3), ResNet-50 (He et al. 2016) with GroupNorm: 25.6 M parameters."""
    layers, width_in = [*normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(width_in, 64 << stage, 2 if stage and not block else 1))
            width_in = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width_in, 1000))


def images(net: nn.Module, batch: int, pixels: int) -> Workload:
    inputs = torch.randn(batch, 3, pixels, pixels)
    return Workload(net, inputs, torch.randint(1000, (batch,)), class_losses)


def vit(batch: int, pixels: int, width: int = 768, depth: int = 12) -> Workload:
    return images(VisionTransformer(pixels, width, depth), batch, pixels)


def resnet50(batch: int, pixels: int, depths: tuple[int, ...] = (3, 4, 6, 3)) -> Workload:
    return images(resnet(depths), batch, pixels)


def unet3d(batch: int, size: int, **widths: tuple[int, ...]) -> Workload:
    from monai.networks.nets import BasicUNet

    def losses(logits: Tensor, masks: Tensor) -> Tensor:
        return mask_losses(logits.flatten(3), masks.flatten(3))

    activation = "LeakyReLU", {"negative_slope": 0.1}  # Opacus refuses the default, in place.
    net = BasicUNet(3, 1, 1, act=activation, norm=("group", {"num_groups": 8}), **widths)
    volumes = torch.randn(batch, 1, size, size, size)
    return Workload(net, volumes, (torch.rand_like(volumes) > 0.5).float(), losses)


class Entry(NamedTuple):
    full: Callable[[], Workload]
    small: Callable[[], Workload]
    target: float | None  # For the time of a private step, over the plain step's.


_SMALL_GPT2 = partial(
    gpt2, n_layer=1, n_embd=32, n_head=2, vocab_size=300, bos_token_id=0, eos_token_id=0
)
GPU_WORKLOADS = {
    "gpt2_long_bf16": Entry(partial(gpt2, 16, 1024), partial(_SMALL_GPT2, 2, 64), 1.15),
    "unet_bf16": Entry(partial(unet, 32, 256), partial(unet, 2, 16), 1.25),
    "gpt2_short_bf16": Entry(partial(gpt2, 64, 128), partial(_SMALL_GPT2, 4, 8), 1.15),
    "vit_bf16": Entry(partial(vit, 128, 224), partial(vit, 2, 32, 64, 1), 1.15),
    "resnet50_bf16": Entry(partial(resnet50, 128, 224), partial(resnet50, 2, 32, (1, 1)), 1.25),
    "llama_lora_bf16": Entry(partial(llama_lora, 8, 1024), partial(llama_lora, 2, 8, 1, 1), 1.15),
    "unet3d_bf16": Entry(
        partial(unet3d, 4, 96), partial(unet3d, 2, 16, features=(8, 8, 8, 8, 16, 8)), 1.25
    ),
    "unet": Entry(partial(unet, 32, 256), partial(unet, 2, 16), 1.25),
    "gpt2_untied_bf16": Entry(
        partial(gpt2, 16, 1024, False), partial(_SMALL_GPT2, 2, 64, False), 1.15
    ),
    "cnn": Entry(partial(cnn, 1024), partial(cnn, 4), 1.25),
    "unet_small": Entry(partial(unet, 16, 64), partial(unet, 2, 16), None),
}


def build(name: str, device: str, small: bool = False) -> Workload:
    torch.manual_seed(0)
    with torch.device(device):
        work = GPU_WORKLOADS[name].small() if small else GPU_WORKLOADS[name].full()
    return replace(work, model=Autocast(work.model)) if name.endswith("_bf16") else work
