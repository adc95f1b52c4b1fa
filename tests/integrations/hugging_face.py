"""Tiny models and runs for the Hugging Face trainer."""

from functools import partial

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from eachgrad.integrations.transformers import Trainer
from tests.integrations import oracle

NOISY = {"noise_multiplier": 1.5}
ROUNDING = 1e-5  # transformers takes the logits to float32.
TOKENS = {"vocab_size": 11, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2} | TOKENS
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def gpt2(kind=hf.GPT2LMHeadModel, **options):
    torch.manual_seed(0)
    options = SIZES | NO_DROPOUT | {"n_positions": 8, "initializer_range": 0.3} | options
    return kind(hf.GPT2Config(**options)).double()


def texts(count=6, labelled=False):
    generator = torch.Generator().manual_seed(0)
    found = [torch.randint(1, 11, (2 + n % 5,), generator=generator).tolist() for n in range(count)]
    return [{"input_ids": ids, "labels": sum(ids) % 2 if labelled else ids} for ids in found]


def padded(records):
    def column(name, padding):
        values = [torch.tensor(record[name]) for record in records]
        return pad_sequence(values, True, padding) if values[0].ndim else torch.stack(values)

    ids = column("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": column("labels", -100)}


def own_loss(model, batch):
    return model(**batch).loss


def rows_of(model, data, loss_of=own_loss):
    return oracle.gradients(model, loss_of, (padded([record]) for record in data))


def trainer_for(folder, model, data, privacy=None, kind=Trainer, given=None, **arguments):
    """By default one noiseless step over all the records, which subtracts the clipped sum."""
    defaults = {
        "per_device_train_batch_size": len(data),
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": float(len(data)),
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    is_seq2seq = issubclass(kind, hf.Seq2SeqTrainer)
    make = hf.Seq2SeqTrainingArguments if is_seq2seq else hf.TrainingArguments
    privacy = {"max_norm": 1.0} | oracle.NOISELESS | (privacy or {})
    args = make(str(folder), **defaults | arguments)
    return kind(model, args, padded, data, privacy=privacy, **given or {})


def movement(trainer):
    before = oracle.weights(trainer.model)
    trainer.train()
    return before - oracle.weights(trainer.model)


def assert_one_at_a_time(folder, model, data, loss_of=own_loss, collate=padded, **options):
    rows = oracle.gradients(model, loss_of, (collate([record]) for record in data))
    bound = oracle.bound_for(rows)
    trainer = trainer_for(folder, model, data, {"max_norm": bound}, **options)
    trainer.data_collator = collate
    oracle.assert_near(movement(trainer), oracle.clipped_sum(rows, bound), ROUNDING)


# Three steps an epoch, with noise, a schedule and a checkpoint after every second step.
noisy_trainer = partial(
    trainer_for,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=-1,
    num_train_epochs=2,
    optim="adamw_torch",
    learning_rate=0.01,
    lr_scheduler_type="linear",
    save_strategy="steps",
    save_steps=2,
    logging_steps=2,
)
