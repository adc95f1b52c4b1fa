"""``per_record``, against the criterion on each record alone in float64."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import eachgrad as eg
from tests.privacy.helpers import clipped, movement

RECORDS = CLASSES = SIDE = 4  # Equal, so that no dimension can be told by its size.
WEIGHT = torch.tensor([0.5, 2.0, 1.0, 3.0], dtype=torch.float64)


def monai(name, **options):
    return lambda: getattr(pytest.importorskip("monai.losses"), name)(**options)


def shifted(logits, labels):
    logits, labels = logits.flatten(2).mT, labels.flatten(1)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def hugging_face():
    loss = pytest.importorskip("transformers.loss.loss_utils").ForCausalLMLoss
    return lambda x, y: loss(x.flatten(2).mT.contiguous(), y.flatten(1), vocab_size=CLASSES)


def branching(outputs, targets):
    targets += 1
    return F.mse_loss(outputs, targets) if targets.sum() > 32 else F.l1_loss(outputs, targets)


def masks():
    return torch.randint(CLASSES, (RECORDS, 1, SIDE, SIDE)).double()


def labels():
    return torch.randint(-1, CLASSES, (RECORDS, SIDE, SIDE)).apply_(lambda n: -100 if n < 0 else n)


def shares():
    return torch.rand(RECORDS, CLASSES, SIDE, SIDE, dtype=torch.float64)


ONE_HOT = {"to_onehot_y": True, "softmax": True}
VECTORISED = {
    "DiceCE": (monai("DiceCELoss", **ONE_HOT), masks),
    "DiceCE, weighted": (
        monai("DiceCELoss", include_background=False, batch=True, weight=WEIGHT, **ONE_HOT),
        masks,
    ),
    "DiceFocal": (monai("DiceFocalLoss", sigmoid=True), shares),
    "cross-entropy": (partial(nn.CrossEntropyLoss, WEIGHT), labels),
    "smoothed": (partial(nn.CrossEntropyLoss, WEIGHT, label_smoothing=0.1), labels),
    "summed": (partial(nn.CrossEntropyLoss, WEIGHT, reduction="sum"), labels),
    "soft labels": (partial(nn.CrossEntropyLoss, WEIGHT), shares),
    "NLL": (partial(nn.NLLLoss, WEIGHT), labels),
    "BCE": (partial(nn.BCEWithLogitsLoss, pos_weight=WEIGHT), shares),
    "MSE": (nn.MSELoss, shares),
    "Huber": (nn.HuberLoss, shares),
    "shifted": (lambda: shifted, labels),
    "Hugging Face": (hugging_face, labels),
}
CRITERIA = VECTORISED | {"branching": (lambda: branching, lambda: shares() - 0.99)}


@pytest.mark.parametrize("name", CRITERIA)
def test_a_private_step_is_that_of_each_record_alone(name):
    torch.manual_seed(0)
    criterion, targets = CRITERIA[name][0](), CRITERIA[name][1]()
    model, inputs, calls = nn.Conv2d(CLASSES, CLASSES, 1).double(), shares(), []
    pairs = zip(inputs.split(1), targets.split(1), strict=True)
    alone = [criterion(model(x), y.clone()) for x, y in pairs]
    rows = [torch.autograd.grad(loss, model.parameters()) for loss in alone]
    rows = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
    tolerance = {"rtol": 1e-5, "atol": 1e-7} if name == "Hugging Face" else {}  # It is float32.

    losses = eg.per_record(lambda *record: calls.append(1) or criterion(*record))
    found = losses(model(inputs), targets)
    torch.testing.assert_close(found, torch.stack(alone), **tolerance)
    assert len(calls) == (1 if name in VECTORISED else 1 + RECORDS)
    explanation = eg.explain(found, model)
    assert not explanation.probed
    assert "generic" not in str(explanation)

    bound = float(rows.norm(dim=1).median())
    trainer = eg.PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), lr=RECORDS),
        TensorDataset(inputs, targets),
        lambda batch: losses(model(batch[0]), batch[1]),
        batch_size=RECORDS,
        max_norm=bound,
        delta=1e-6,
        steps=1,
        noise_multiplier=0.0,
    )
    if name in VECTORISED:
        assert len(trainer.check().sampled) == 1  # Marks followed all of it.
    expected = clipped(rows, bound).sum(0)
    torch.testing.assert_close(movement(model, trainer.step), expected, **tolerance)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=2), min_size=1, max_size=4))
def test_ignored_labels_count_for_nothing_even_if_all_are(labels):
    labels, criterion = torch.tensor(labels), nn.CrossEntropyLoss(WEIGHT, ignore_index=0)
    logits = torch.randn(len(labels), CLASSES, 2, dtype=torch.float64, requires_grad=True)
    found = eg.per_record(criterion)(logits, labels)
    alone = torch.stack([*map(criterion, logits.split(1), labels.split(1))])
    torch.testing.assert_close(found, alone.nan_to_num(0))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (found, alone)))


def test_nested_arguments_are_cut_and_keywords_are_not():
    def criterion(outputs, power, *, scale):
        return ((outputs["fine"] + outputs["coarse"][0]) ** power * scale).sum()

    x, losses = torch.rand(3, 3), eg.per_record(criterion)
    found = losses({"fine": x, "coarse": [2 * x]}, 2, scale=x[0])
    torch.testing.assert_close(found, (9 * x * x * x[0]).sum(1))
    assert losses({"fine": x[:0], "coarse": [x[:0]]}, 2, scale=x[0]).shape == (0,)


def test_autocast_keeps_the_loss_in_float32():
    logits, targets = torch.randn(3, 50).bfloat16(), torch.arange(3)
    with torch.autocast("cpu"):
        found = eg.per_record(F.cross_entropy)(logits, targets)
        torch.testing.assert_close(found, F.cross_entropy(logits, targets, reduction="none"))


def test_monai_tensors_are_vectorised():
    meta, calls = pytest.importorskip("monai.data").MetaTensor, []
    criterion, outputs, targets = monai("DiceCELoss", **ONE_HOT)(), shares(), masks()
    losses = eg.per_record(lambda *record: calls.append(1) or criterion(*record))
    torch.testing.assert_close(losses(meta(outputs), meta(targets)), losses(outputs, targets))
    assert len(calls) == 2


def doubling(outputs):
    return outputs.mul_(2).sum() * outputs.max().item()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: eg.per_record(nn.MSELoss), "has been built"),
        (lambda x: eg.per_record(nn.MSELoss(reduction="none"))(x, x), r"shape \[1, 2\]"),
        (lambda x: eg.per_record(nn.MSELoss())(x, x.flatten()), "records on dimension 0"),
        (lambda x: eg.per_record(doubling)(x.requires_grad_() + 1), "in place"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        call(torch.ones(3, 2))
