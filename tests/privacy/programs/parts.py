"""Tiny models, data and losses that the programs share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from tests.privacy.programs.program import Program

# Small enough that batches often have the size of one of them.
RECORDS, FEATURES, HIDDEN, CLASSES = 6, 3, 4, 2
LENGTHS = (3, 7, 2, 5, 4, 6)
VOCAB, PAD, MASK, IGNORED = 11, 0, 1, -100
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 48,
    "pad_token_id": PAD,
    # At the usual 0.02, attention is nearly uniform and hardly shows in the gradient.
    "initializer_range": 0.3,
}


class Net(nn.Module):
    """A module made of named parts, and ``function(self, *inputs)`` as its forward pass."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(inputs=FEATURES, outputs=CLASSES):
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, outputs))


def two_layers(function, **parts):
    return Net(
        function, first=nn.Linear(FEATURES, HIDDEN), head=nn.Linear(HIDDEN, CLASSES), **parts
    )


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def labelled(inputs):
    return [(x, torch.tensor(int(index % 3 == 1))) for index, x in enumerate(inputs)]


def vectors(count=RECORDS, dtype=torch.float32):
    return labelled(torch.randn(count, FEATURES, dtype=dtype))


def images(size=4):
    return labelled(torch.randn(RECORDS, 1, size, size))


def sequences(lengths=LENGTHS):
    return labelled(torch.randn(length, FEATURES) for length in lengths)


def sentences(lengths=LENGTHS):
    return labelled(torch.randint(MASK + 1, VOCAB, (length,)) for length in lengths)


def graphs():
    """Rings of several sizes: nodes, edges as [edges, 2], and a label."""
    rings = [torch.stack([torch.arange(n), torch.arange(n).roll(1)], 1) for n in LENGTHS]
    return [(x, ring, label) for (x, label), ring in zip(sequences(), rings, strict=True)]


def pad(records, side="right"):
    """Inputs padded to the longest, a mask of their real positions, and labels."""
    inputs, labels = zip(*records, strict=True)
    real = [torch.ones(len(x), dtype=torch.long) for x in inputs]
    padded = [pad_sequence(list(part), True, padding_side=side) for part in (inputs, real)]
    return *padded, torch.stack(labels)


def pad_left(records):
    return pad(records, "left")


def pad_with_lengths(records):
    inputs, _, labels = pad(records)
    return inputs, [len(x) for x, _ in records], labels


def masked_mean(values, mask):
    """The mean over dimension 1, of the real positions alone."""
    mask = mask[..., None] if values.ndim == 3 else mask
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def token_losses(logits, labels):
    return cross_entropy(logits.transpose(1, 2), labels)


def classify(model, batch):
    *inputs, labels = batch
    return cross_entropy(model(*inputs), labels)


def in_bfloat16(losses):
    def under_autocast(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return losses(model, batch)

    return under_autocast


def in_collation(function, dataset=None):
    """A classifier whose collation ends with ``function(inputs)``."""

    def collate(records):
        x, labels = default_collate(records)
        return function(x), labels

    return Program(mlp(), dataset or vectors(), classify, collate)


def before_the_model(function, dataset=None):
    """A classifier that is given ``function(inputs)``."""

    def losses(model, batch):
        x, labels = batch
        return cross_entropy(model(function(x)), labels)

    return Program(mlp(), dataset or vectors(), losses)


def in_the_model(function, dataset=None):
    """A classifier with ``function(hidden)`` between its layers."""
    model = two_layers(lambda net, x: net.head(function(net.first(x)).tanh()))
    return Program(model, dataset or vectors(), classify)


def in_the_loss(function, dataset=None):
    """A classifier whose losses are ``function(logits, labels)``."""
    return Program(
        mlp(), dataset or vectors(), lambda model, batch: function(model(batch[0]), batch[1])
    )


def gpt2(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCAB,
        n_embd=8,
        n_layer=1,
        n_head=2,
        n_positions=16,
        initializer_range=TEXT["initializer_range"],
        bos_token_id=PAD,
        eos_token_id=PAD,
        use_cache=False,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout),
    )
    return GPT2LMHeadModel(config)


def next_token_losses(logits, ids, mask):
    return masked_mean(token_losses(logits[:, :-1], ids[:, 1:]), mask[:, :-1] * mask[:, 1:])


def bert_for_masked_words(dropout=0.0):
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **TEXT)
    return BertForMaskedLM(config)


def token_lists():
    return [{"input_ids": ids.tolist()} for ids, _ in sentences([2 * n for n in LENGTHS])]


def masking_collator():
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    words = {"[PAD]": PAD, "[MASK]": MASK} | {f"word{n}": n for n in range(MASK + 1, VOCAB)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel(words, unk_token="[PAD]")),
        pad_token="[PAD]",
        mask_token="[MASK]",
    )
    return DataCollatorForLanguageModeling(tokenizer, mlm=True, mlm_probability=0.4)
