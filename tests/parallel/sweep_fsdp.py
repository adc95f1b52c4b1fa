"""FSDP2 at length: every option on more numbers of ranks, HSDP, the zoo and Hugging Face models."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import eachgrad as eg
from tests.parallel.fsdp import (
    TOKENS,
    WAYS,
    losses_of,
    nested,
    new_model,
    released,
    rows_of,
    trainer_for,
)
from tests.parallel.test_fsdp import (
    OPTIONS,
    check_error,
    check_mixed_precision,
    check_noise,
    check_run,
    check_update,
    step_sum,
)
from tests.privacy import helpers
from tests.privacy.helpers import clipped
from tests.zoo import CASES


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.ranks(1, 3)
def test_every_way_to_shard(mesh, way):
    check_update(mesh, way)


def hybrid(mesh):
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    check_update(square, "nested")
    check_noise(square)


def test_hsdp(groups):
    groups[4].run(hybrid)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.ranks(2)
def test_mixed_precision(mesh, dtype):
    check_mixed_precision(mesh, dtype)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.ranks(3)
def test_a_run_matches_one_process(mesh, name):
    check_run(mesh, name)


@pytest.mark.parametrize("place", ["forward", "backward", "after"])
@pytest.mark.ranks(3)
def test_an_error_on_one_rank_stops_the_step_on_all(mesh, place):
    check_error(mesh, place)


@pytest.mark.ranks(2)
def test_evaluation_between_steps_meets_the_new_weights(mesh):
    plain, model = new_model(), nested(new_model(), mesh)
    trainers = [
        trainer_for(m, optimizer=torch.optim.SGD(m.parameters(), lr=1.0), distributed=m is model)
        for m in (plain, model)
    ]
    for _ in range(2):
        for trainer in trainers:
            trainer.step()
        with torch.no_grad():  # FSDP then shows whole copies of the root's parameters.
            assert_close(model(TOKENS), plain(TOKENS))
    assert trainers[1].check().sampled == trainers[0].check().sampled
    for m in (plain, model):  # FSDP's own backward pass still works.
        m.zero_grad()
        losses_of(m, TOKENS).mean().backward()
    assert_close(released(model), released(plain))


@pytest.mark.ranks(2)
def test_the_comparison_runs_at_woken_weights(mesh):
    """A gate of zero hides the batch's size from the loss, and from the block's gradients."""

    def losses(model, tokens):
        x = model.embedding(tokens)
        return (x + model.blocks[0].gate ** 2 * model.blocks[1](x) / len(x)).square().mean((1, 2))

    with pytest.raises(eg.SamplesInteract, match="size"):
        trainer_for(nested(new_model(), mesh), losses=losses).step()


@pytest.mark.ranks(2)
def test_a_model_that_is_called_under_vmap_or_lists_its_parameters(mesh):
    def losses(model, tokens):
        outputs = torch.vmap(model.blocks[0].up)(model.embedding(tokens))
        return outputs.square().mean((1, 2)) * sum(p.square().sum() for p in model.parameters())

    found = step_sum(nested(new_model(), mesh), losses=losses)
    assert_close(found, clipped(rows_of(new_model(), losses=losses), 1.0).sum(0))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.ranks(1)
def test_the_zoo(mesh, name):
    case = CASES[name]()
    expected = clipped(helpers.gradient_rows(CASES[name]()), 1e-2).sum(0)
    scalars = {p for p in case.model.parameters() if not (p.ndim and p.is_contiguous())}
    fully_shard(case.model, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
    optimizer = torch.optim.SGD(case.model.parameters(), lr=0.0)
    helpers.trainer_for(case, optimizer, max_norm=1e-2).step()
    found = released(case.model) * len(case.targets)
    assert (found - expected).norm() <= case.tolerance * expected.norm()


def language_model(kind):
    import peft
    import transformers

    torch.manual_seed(0)
    ends = {"vocab_size": 7, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    if kind == "gpt2":
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, **rates, **ends)
        model = transformers.GPT2LMHeadModel(config)
        return model, model.transformer.h
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes, **ends)
    model = transformers.LlamaForCausalLM(config)
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, adapters), model.model.layers


def next_token_losses(model, tokens):
    return losses_of(lambda x: model(input_ids=x).logits, tokens)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama with LoRA"])
@pytest.mark.ranks(2)
def test_hugging_face_models(mesh, kind, recomputes, dtype):
    model, layers = language_model(kind)
    expected = clipped(rows_of(model, losses=next_token_losses), 1e-3).sum(0)
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    found = step_sum(model, losses=next_token_losses, max_norm=1e-3, micro_batch=4)
    assert (found - expected).norm() / expected.norm() < (0.05 if dtype else 1e-5)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.conv = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh())
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 7))

    def forward(self, tokens):
        x = self.lstm(self.embedding(tokens))[0]
        return self.head(self.conv(self.attention(x, x, x)[0].mT).mT)


@pytest.mark.ranks(2)
def test_layers_that_hold_their_weights_in_other_ways(mesh):
    def build():
        torch.manual_seed(0)
        return Layers().double()

    rows = torch.cat([rows_of(build(), record[None]) for record in TOKENS])
    model, advanced = build(), build()
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    assert_close(step_sum(model, micro_batch=4), clipped(rows, 1.0).sum(0))
    advanced(TOKENS)
    assert_close(dict(model.named_buffers()), dict(advanced.named_buffers()))
    assert all(type(module._parameters) is dict for module in model.modules())
