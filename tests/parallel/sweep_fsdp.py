"""Hugging Face models under fully_shard, and every way to shard on every number of ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

from tests.parallel.fsdp import TOKENS, WAYS, losses_of, rows_of
from tests.parallel.test_fsdp import check_update, step_sum
from tests.privacy.helpers import clipped


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.ranks(1, 3)
def test_every_way_to_shard(mesh, way):
    check_update(mesh, way)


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
