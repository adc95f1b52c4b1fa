"""Unmodified models from other libraries, tiny, with their default attention."""

import pytest
import torch
from torch import nn

import eachgrad as eg
from tests.gradients.battery import assert_exact, in_dtype, losses_of, slow_parts
from tests.zoo import N, oracle
from tests.zoo.cases import VOCAB, cross_entropy, floats, make_case, register, tokens

MODELS = {}
model = register(MODELS)
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}


class Called(nn.Module):
    """Gives a library's model the calling convention of the zoo."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner.eval(), call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def text_case(inner, **options):
    mask = (
        torch.arange(N) <= torch.arange(N)[:, None].clamp(min=1)
    ).long()  # As long as the batch.
    called = Called(inner, lambda inner, ids, mask: inner(ids, attention_mask=mask).logits)
    return make_case(called, tokens(N), mask, losses=cross_entropy, **options)


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16}
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCAB, bos_token_id=0, eos_token_id=0, **sizes))


@model
def bert():
    from transformers import BertConfig, BertForSequenceClassification

    return text_case(BertForSequenceClassification(BertConfig(**TEXT)))


@model
def gpt2():
    return text_case(tiny_gpt2())


@model
def gpt2_with_lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return text_case(get_peft_model(tiny_gpt2(), config))


@model
def llama_classifier():
    from transformers import LlamaConfig, LlamaForSequenceClassification

    config = LlamaConfig(num_key_value_heads=1, pad_token_id=0, **TEXT)
    # Its norms work in float32.
    return text_case(LlamaForSequenceClassification(config), tolerance=1e-5)


@model
def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=VOCAB, d_model=8, d_kv=4, d_ff=12, num_layers=2, num_heads=2)
    called = Called(
        T5ForConditionalGeneration(config),
        lambda inner, source, target: inner(source, decoder_input_ids=target).logits,
    )
    return make_case(called, tokens(N), tokens(3), losses=cross_entropy, tolerance=1e-5)


@model
def swin():
    from transformers import SwinConfig, SwinForImageClassification

    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 4, "window_size": 2}
    config = SwinConfig(depths=[2, 1], num_heads=[2, 2], num_channels=1, **sizes)
    called = Called(SwinForImageClassification(config), lambda inner, x: inner(x).logits)
    return make_case(called, floats(1, 16, 16), losses=cross_entropy, tolerance=1e-5)


@model
def diffusion_unet():
    from diffusers import UNet2DModel

    unet = UNet2DModel(
        in_channels=1,
        out_channels=1,
        block_out_channels=(4, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=4,
    )
    called = Called(unet, lambda inner, x, time: inner(x, time).sample)
    return make_case(called, floats(1, 8, 8), torch.arange(N))


@model
def monai_unet():
    from monai.networks.nets import UNet

    return make_case(UNet(3, 1, 2, (2, 4, 4), (2, 2), num_res_units=2), floats(1, 8, 8, 8))


@model
def monai_dynunet():
    from monai.networks.nets import DynUNet

    unet = DynUNet(2, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[2, 4, 4])
    return make_case(unet, floats(1, 8, 8))


@pytest.mark.parametrize("name", MODELS)
def test_exact_in_one_pass(name):
    case = MODELS[name]()
    assert_exact(eg.per_sample(losses_of(case), case.model), oracle(case), case.tolerance)
    single = in_dtype(case, torch.float32)
    assert slow_parts(losses_of(single), single.model) == []
