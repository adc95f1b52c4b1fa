"""More models, losses and options through the Hugging Face trainer."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import eachgrad as eg
from eachgrad.integrations.transformers import Trainer
from tests.integrations import oracle
from tests.integrations.hugging_face import (
    NOISY,
    ROUNDING,
    SIZES,
    TOKENS,
    assert_one_at_a_time,
    gpt2,
    movement,
    noisy_trainer,
    own_loss,
    padded,
    rows_of,
    texts,
    trainer_for,
)

pytestmark = pytest.mark.filterwarnings("error:.*but slower", "error:.*performance drop")


def bert(kind=hf.BertForSequenceClassification, **options):
    config = hf.BertConfig(
        intermediate_size=8,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        **SIZES,
        **options,
    )
    return kind(config).double()


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes, **TOKENS)
    return hf.T5ForConditionalGeneration(config).double()


class Seq2Seq(Trainer, hf.Seq2SeqTrainer):
    pass


def weighted(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    weight = torch.linspace(1, 3, 11, dtype=logits.dtype)
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), weight)


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return weighted(model, inputs)


class Shifted(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs["input_ids"] = inputs["input_ids"] % 10 + 1
        return super().training_step(model, inputs, num_items_in_batch)


def shifted(model, batch):
    return own_loss(model, batch | {"input_ids": batch["input_ids"] % 10 + 1})


def smoothed(model, batch):
    logits = model(batch["input_ids"]).logits[0, :-1]
    return F.cross_entropy(logits, batch["labels"][0, 1:], label_smoothing=0.1)


def by_count(outputs, labels, num_items_in_batch):
    logits = outputs.logits.flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten(), reduction="sum") / num_items_in_batch


def by_own_count(model, batch):
    return by_count(model(batch["input_ids"]), batch["labels"], batch["labels"].numel())


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=8, **SIZES)).double()


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{part}_{name}": n for name, n in sizes.items() for part in ("encoder", "decoder")}
    config = hf.BartConfig(d_model=8, dropout=0, max_position_embeddings=8, **sizes, **TOKENS)
    return hf.BartForConditionalGeneration(config).double()


SETUPS = {
    "GPT-2": (gpt2, own_loss, {}),
    "Llama": (llama, own_loss, {}),
    "masked words": (partial(bert, hf.BertForMaskedLM), own_loss, {}),
    "a tagger": (partial(bert, hf.BertForTokenClassification, num_labels=11), own_loss, {}),
    "a classifier": (bert, own_loss, {}),
    "a decoder's classifier": (partial(gpt2, hf.GPT2ForSequenceClassification), own_loss, {}),
    "T5": (t5, own_loss, {"kind": Seq2Seq}),
    "BART": (bart, own_loss, {}),
    "compute_loss": (gpt2, weighted, {"kind": Weighted}),
    "training_step": (gpt2, shifted, {"kind": Shifted}),
    "compute_loss_func": (gpt2, by_own_count, {"given": {"compute_loss_func": by_count}}),
    "label smoothing": (gpt2, smoothed, {"label_smoothing_factor": 0.1}),
    "workers": (gpt2, own_loss, {"dataloader_num_workers": 1}),
}


@pytest.mark.parametrize("name", SETUPS)
def test_the_update_is_that_of_one_record_at_a_time(name, tmp_path):
    make, loss_of, options = SETUPS[name]
    assert_one_at_a_time(tmp_path, make(), texts(labelled="classifier" in name), loss_of, **options)


def test_images(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.ViTConfig(image_size=4, patch_size=2, intermediate_size=8, **sizes)
    data = [{"pixel_values": torch.randn(3, 4, 4).double(), "label": n % 2} for n in range(6)]
    model = hf.ViTForImageClassification(config).double()
    assert_one_at_a_time(tmp_path, model, data, collate=hf.default_data_collator)


def test_packed_sequences(tmp_path):
    with pytest.warns(UserWarning, match="a pass of its own"):
        assert_one_at_a_time(tmp_path, llama(), texts(), collate=hf.DataCollatorWithFlattening())


def test_the_librarys_own_collator_that_masks_words(tmp_path):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(n): n for n in range(11)}, unk_token="1"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", mask_token="10")
    data = [{"input_ids": record["input_ids"]} for record in texts(12)]
    model, options = bert(hf.BertForMaskedLM), {"max_steps": 3, "learning_rate": 0.1}
    trainer = trainer_for(tmp_path, model, data, per_device_train_batch_size=6, **options)
    trainer.data_collator = hf.DataCollatorForLanguageModeling(tokenizer)  # Some get no label.
    assert 0 < movement(trainer).norm() < 0.3 * 2


def test_bfloat16(tmp_path):
    model, data, dtypes = gpt2().float(), texts(), []
    rows = rows_of(model, data)
    model.lm_head.register_forward_hook(lambda *call: dtypes.append(call[2].dtype))
    found = movement(trainer_for(tmp_path, model, data, bf16=True))
    oracle.assert_near(found, oracle.clipped_sum(rows, 1.0), 0.05)
    assert torch.bfloat16 in dtypes


def test_max_grad_norm_clips_the_private_gradient_if_it_is_set(tmp_path):
    found = movement(trainer_for(tmp_path, gpt2(), texts(), max_grad_norm=0.01))
    assert float(found.norm()) == pytest.approx(0.06, rel=1e-4)


def test_steps_that_a_rollback_undoes_stay_spent(tmp_path):
    def stop_once(private):
        return len(taken) == 2 and private.stop()

    taken = []
    privacy = NOISY | {"callback": lambda private: (stop_once(private), taken.append(1))}
    trainer = noisy_trainer(tmp_path, gpt2(), texts(12), privacy)
    trainer.train()
    assert trainer.state.global_step == 3
    trainer.train(resume_from_checkpoint=True)
    assert (len(taken), trainer.state.global_step) == (6, 5)


def test_every_mechanism_gives_private_trainers_weights_log_and_report(tmp_path):
    model, data, entries = gpt2(), texts(12), []
    options = NOISY | {"seed": 3, "max_norm": 1.0, "delta": 1e-6, "clipping": "adaptive"}
    options |= {"bands": 2, "whiten": [padded(texts(4))], "micro_batch": 4}
    twin = eg.PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        data,
        lambda batch: eg.per_record(model.loss_function)(
            model(**batch | {"labels": None}).logits, batch["labels"], vocab_size=11
        ),
        collate_fn=padded,
        batch_size=4,
        steps=2,
        log=entries.append,
        **options,
    )
    twin.fit(progress=False)
    arguments = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "logging_steps": 1}
    trainer = trainer_for(tmp_path, gpt2(), data, options | {"log": True}, max_steps=2, **arguments)
    oracle.assert_near(movement(trainer), oracle.weights(gpt2()) - oracle.weights(model), ROUNDING)
    assert str(trainer.report()) == str(twin.report())
    for ours, theirs in zip(trainer.state.log_history, entries, strict=False):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)
    assert "clipped" in trainer.state.log_history[1]


def test_torch_compile_takes_the_compiled_step(tmp_path, without_inductor):
    found = []
    for option in ({}, {"torch_compile": True}):
        trainer = trainer_for(tmp_path, gpt2(), texts(), max_steps=6, learning_rate=0.1, **option)
        found.append(movement(trainer))
    assert trainer._hosted._trainer._run.tracer.compiled_passes >= 2
    oracle.assert_near(*found, ROUNDING)


def test_empty_batches_are_steps_of_noise(tmp_path):
    sizes, moves = [], []

    class Watch(hf.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            sizes.append(0)

        def on_pre_optimizer_step(self, *args, model, **kwargs):
            moves.append(float(model.lm_head.weight.grad.norm()))

    def count(losses, norms):
        sizes[-1] += len(losses)

    privacy, given = NOISY | {"seed": 0, "non_private_callback": count}, {"callbacks": [Watch()]}
    options = {"per_device_train_batch_size": 1, "max_steps": 6, "learning_rate": 0.01}
    trainer_for(tmp_path, gpt2(), texts(), privacy, given=given, **options).train()
    assert 0 in sizes
    assert [move > 1 for move in moves] == [True] * 6
