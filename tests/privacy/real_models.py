"""Other people's models at a tiny size. Each gives a model, its records and their losses."""

import torch
import torch.nn.functional as F

import eachgrad as eg

RECORDS, TOKENS, VOCAB = 12, 8, 40


def _text():
    lengths = torch.randint(3, TOKENS + 1, (RECORDS, 1))
    return torch.randint(VOCAB, (RECORDS, TOKENS)), (torch.arange(TOKENS) < lengths).long()


def _language_losses(model, ids, mask):
    logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1]
    labels = ids.masked_fill(mask == 0, -100)[:, 1:]
    return F.cross_entropy(logits.mT, labels, reduction="none").sum(1) / mask[:, 1:].sum(1)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": TOKENS, "vocab_size": VOCAB}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config), _text(), _language_losses


def llama_with_lora(checkpoints=False):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": VOCAB}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, use_cache=not checkpoints))
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False)
    return get_peft_model(model, adapters).train(), _text(), _language_losses


def checkpointed_llama():
    return llama_with_lora(checkpoints=True)


def monai_unet():
    from monai.data import MetaTensor
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet

    model = UNet(2, 1, 2, (4, 8), (2,), num_res_units=1, norm=("instance", {"affine": True}))
    criterion = eg.per_record(DiceCELoss(to_onehot_y=True, softmax=True))
    records = torch.randn(RECORDS, 1, 8, 8), torch.randint(2, (RECORDS, 1, 8, 8))
    return model, records, lambda model, x, y: criterion(model(MetaTensor(x)), MetaTensor(y))


def diffusers_unet():
    from diffusers import DDPMScheduler, UNet2DModel

    model = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
    )
    schedule = DDPMScheduler()

    def losses(model, x):
        noise, times = torch.randn_like(x), torch.randint(1000, (len(x),))
        predicted = model(schedule.add_noise(x, noise, times), times).sample
        return (predicted - noise).square().mean((1, 2, 3))

    return model, (torch.randn(RECORDS, 3, 8, 8),), losses


def own_layers():
    layers = torch.nn.Conv2d(16, 16, 3, padding=1), eg.nn.GroupNorm(4, 16), torch.nn.SiLU()
    model = torch.nn.Sequential(*layers, torch.nn.Conv2d(16, 16, 3))
    return model, (torch.randn(RECORDS, 16, 36, 36),), lambda m, x: m(x).square().mean((1, 2, 3))


MODELS = [gpt2, llama_with_lora, checkpointed_llama, monai_unet, diffusers_unet, own_layers]
