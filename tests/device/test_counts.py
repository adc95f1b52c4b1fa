"""What a whole step asks of a GPU, seen on meta tensors in bfloat16."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import eachgrad as eg

pytest.importorskip("triton")

from tests.device.counting import counting, private_step

SMALL = 1 << 12  # Values. No tensor of these models' activations is as small.


class TiedLanguageModel(nn.Module):
    def __init__(self, width=768):
        super().__init__()
        self.tokens, self.places = nn.Embedding(5000, width), nn.Parameter(torch.empty(1024, width))
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.rms = nn.Linear(width, width), nn.RMSNorm(width)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places[: tokens.shape[1]]
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 12, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        logits = F.linear(self.rms(x + F.dropout(self.out(mixed))), self.tokens.weight)
        each = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
        return each.view_as(tokens).mean(1)


class Images(nn.Sequential):
    """Its convolutions take each of the three routes."""

    def __init__(self):
        super().__init__(
            nn.Conv2d(3, 64, 3, padding=1),
            eg.nn.GroupNorm(8, 64, activation="silu"),
            nn.Conv2d(64, 512, 2, 2),
            nn.GroupNorm(8, 512),
            nn.Conv2d(512, 512, 3, padding=1),
            nn.MaxPool2d(4),
            nn.Conv2d(512, 512, 3, padding=1),
            nn.ConvTranspose2d(512, 8, 2, 2),
            nn.Flatten(),
            nn.Linear(512, 1),
            nn.Flatten(0),
        )


PROBLEMS = {
    "long sequences": (TiedLanguageModel, torch.zeros(6, 1024, dtype=torch.int64)),
    "short sequences": (TiedLanguageModel, torch.zeros(6, 64, dtype=torch.int64)),
    "images": (Images, torch.zeros(6, 3, 32, 32, dtype=torch.bfloat16)),
}


def built(problem):
    build, inputs = PROBLEMS[problem]
    with torch.device("meta"):
        return build().bfloat16(), inputs


@pytest.mark.parametrize(
    "options",
    [{}, {"sparsity": 0.5, "mask_every": 1}, {"clipping": "per_layer"}, {"micro_batch": 3}],
    ids=str,
)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_step_never_waits_widens_a_product_or_sends_noise(problem, options):
    model, inputs = built(problem)
    counts = private_step(model, TensorDataset(inputs), lambda batch: model(*batch), **options)
    assert counts.waits == []
    assert counts.widest_float32_factor < SMALL
    assert counts.uploaded - inputs.nbytes < 4 * SMALL  # Tables of addresses, and the key.
    assert counts.launches["triton noise._add_noise"] == 1
    assert counts.launches["triton noise._draw_masks"] == ("sparsity" in options)
    assert counts.launches["_scaled_dot_product_flash_attention"] <= 2


@pytest.mark.parametrize("micro_batch", [None, 3])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_step_on_people_never_waits(problem, micro_batch):
    model, inputs = built(problem)
    options = {"user_ids": [0, 1, 1, 1, 1, 2, 2], "batch_size": 3, "micro_batch": micro_batch}
    dataset = TensorDataset(torch.cat([inputs, inputs[:1]]))
    counts = private_step(model, dataset, lambda batch: model(*batch), **options)
    assert counts.waits == []
    assert counts.widest_float32_factor < SMALL


def test_the_count_sees_each_of_those_faults():
    model, inputs = built("images")
    with eg.tuned_kernels(False):
        counts = private_step(model, TensorDataset(inputs), lambda batch: model(*batch))
    assert counts.widest_float32_factor > 100 * SMALL
    assert counts.uploaded > sum(parameter.numel() for parameter in model.parameters())
    with counting() as counts:
        values = torch.ones(3, device="meta")
        values.sum().item(), values.cpu(), values.to("cpu", non_blocking=True)
    assert len(counts.waits) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_many_small_parameters_share_one_launch_for_norms_and_one_for_sums(dtype):
    scales = {f"{n}": torch.ones(n + 1, device="meta", dtype=dtype) for n in range(300)}
    x = torch.ones(4, 300, device="meta", dtype=dtype)
    losses = sum((x[:, : len(s)] + s.requires_grad_()).tanh().sum(1) for s in scales.values())
    grads = eg.per_sample(losses, scales)
    with counting() as counts:
        grads.sum(1 / grads.norms())
    assert counts.launches["triton dense._square"] == counts.launches["triton dense._weigh"] == 1
    assert counts.launches.total() < 12


def test_explain_names_each_weights_route_and_kernel():
    model, inputs = built("images")
    found = eg.explain(model(inputs.to("meta")), model).parameters
    assert {
        name: found[name].kernel for name in ("0.weight", "0.bias", "4.weight", "6.weight")
    } == {
        "0.weight": "Triton convolution, Triton sum of squares",
        "0.bias": "Triton sum of squares",
        "4.weight": "Triton product norms, Triton weighted sum",
        "6.weight": "Triton Gram norms, Triton weighted sum",
    }
