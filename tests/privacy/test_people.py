"""People as the unit, against one person at a time in float64."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset, default_collate

import eachgrad as eg
from eachgrad.cli import main
from tests.privacy.helpers import clipped, linear_trainer, movement, weights
from tests.privacy.people import IDS, Clinic, trainer_of


@pytest.mark.parametrize("micro_batch", [None, 1, 4])
@pytest.mark.parametrize("form", ["tensors", "dicts", "crops"])
def test_the_update_is_that_of_one_person_at_a_time(form, micro_batch):
    clinic, seen = Clinic(crops=form == "crops"), []
    gradients = clinic.gradients()
    bound, options = float(gradients.norm(dim=1).median()), {"micro_batch": micro_batch}
    if form == "tensors":
        options["dataset"] = TensorDataset(torch.stack([item["x"] for item in clinic.items]))
    trainer = clinic.trainer(
        max_norm=bound, non_private_callback=lambda *x: seen.append(x), **options
    )
    torch.testing.assert_close(
        movement(clinic.model, trainer.step), clipped(gradients, bound).sum(0)
    )
    norms = torch.cat([norms for _, norms in seen]).sort().values
    torch.testing.assert_close(norms, gradients.norm(dim=1).sort().values)
    assert max(clinic.rows_seen) <= (micro_batch or 99)


@pytest.mark.parametrize(
    "options",
    [
        {"clipping": "per_layer"},
        {"clipping": "automatic", "views": 2},
        {"sparsity": 0.5, "views": 5},
        {"collate_fn": lambda rows: default_collate(rows), "max_per_user": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_parts_give_what_a_whole_person_does(options):
    def moved(micro_batch):
        clinic = Clinic(crops=True)
        trainer = clinic.trainer(max_norm=0.3, micro_batch=micro_batch, seed=1, **options)
        return movement(clinic.model, trainer.step)

    torch.testing.assert_close(moved(4), moved(None))


def test_people_whom_the_engine_cannot_separate_go_one_at_a_time(monkeypatch):
    def only_alone(processes, losses, parameters):
        if len(losses) > 1:
            raise eg.NotSeparable
        return eg.per_sample(losses, parameters)

    monkeypatch.setattr("eachgrad.privacy.processes.Processes.per_sample", only_alone)
    clinic = Clinic(crops=True)
    expected = clipped(clinic.gradients(), 0.5).sum(0)
    trainer = clinic.trainer(max_norm=0.5, micro_batch=6)
    torch.testing.assert_close(movement(clinic.model, trainer.step), expected)


def test_workers_change_nothing():
    def trained(workers):
        clinic = Clinic(crops=True)
        options = {"batch_size": 2, "steps": 4, "max_per_user": 3, "micro_batch": 3, "seed": 2}
        clinic.trainer(num_workers=workers, **options).fit(progress=False)
        return weights(clinic.model)

    assert torch.equal(trained(1), trained(0))


def released(gradients, ids, **options):
    settings = {"batch_size": len(set(ids)), "steps": 1} | options
    return linear_trainer(gradients, user_ids=ids, **settings)[1]()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=10),
    st.lists(st.sampled_from([1.0, -1e9, np.nan, np.inf]), min_size=1, max_size=7),
    st.sampled_from([None, 2, 5]),
    st.randoms(),
)
def test_removing_a_person_moves_the_sum_by_at_most_the_bound(ids, scales, micro_batch, random):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(len(ids) + len(scales), 3, generator=generator, dtype=torch.float64)
    rows[len(ids) :] = (5 + rows[len(ids) :]) * torch.tensor(scales)[:, None]
    everyone = ids + ["added"] * len(scales)
    order = random.sample(range(len(rows)), len(rows))
    after = released(rows[order], [everyone[n] for n in order], micro_batch=micro_batch)
    change = after - released(rows[: len(ids)], ids, micro_batch=micro_batch)
    own = clipped(rows[len(ids) :].mean(0, keepdim=True), 1.0)[0].nan_to_num(0)
    torch.testing.assert_close(change, own)
    assert change.norm() <= 1 + 1e-9


def test_people_are_sampled_whole_and_items_are_chosen_afresh():
    def draws(ids):
        rows = torch.eye(12, dtype=torch.float64)[: len(ids)]
        _, step = linear_trainer(rows, user_ids=ids, max_per_user=2, batch_size=1, steps=60)
        return torch.stack([step() for _ in range(60)])

    sums = draws([0] + [1] * 4)
    assert set(sums[:, 0].tolist()) == {0, 1}
    assert set(map(tuple, sums[:, 1:5].sort().values.tolist())) == {(0, 0, 0, 0), (0, 0, 0.5, 0.5)}
    assert len(Counter(map(tuple, sums[:, 1:5].tolist()))) == 1 + 6
    assert 18 < sums[:, 0].sum() < 42
    assert 18 < sums[:, 1:5].sum() < 42
    # The first person's further items leave the second's draws as they were.
    assert torch.equal(draws([0] + [1] * 4 + [0] * 7)[:, 1:5], sums[:, 1:5])


def test_epsilon_counts_people(capsys):
    trainer = Clinic().trainer(batch_size=2, steps=None, epochs=2, noise_multiplier=1.0)
    trainer.fit(progress=False)
    epsilon = eg.privacy.epsilon_for(noise_multiplier=1.0, sample_rate=0.4, steps=5, delta=1e-6)
    assert (trainer.steps, trainer.sample_rate, trainer.epsilon()) == (5, 0.4, epsilon)
    typed = "budget --people 5 --batch-size 2 --epochs 2 --delta 1e-6 --noise-multiplier 1 --json"
    main(typed.split())
    facts = json.loads(capsys.readouterr().out)
    assert (facts["epsilon"], facts["protects"]) == (epsilon, "one person")


def centred_by_person(batch):
    x, person = batch["x"], batch["person"]
    totals = x.new_zeros(8, 3).index_add(0, person, x)
    return x - 0.5 * totals[person]


def test_dropout_raises_no_false_alarm():
    clinic = Clinic(crops=True, inputs=lambda batch: nn.functional.dropout(batch["x"]))
    trainer = clinic.trainer(batch_size=3, steps=8, micro_batch=7, max_per_user=3, seed=0)
    trainer.fit(progress=False)
    assert len(trainer.check().sampled) == 1
    assert max(clinic.rows_seen) <= 7


def test_one_persons_rows_may_meet():
    clinic = Clinic(crops=True, inputs=centred_by_person)
    expected = clipped(clinic.gradients(), 1.0).sum(0)
    torch.testing.assert_close(movement(clinic.model, clinic.trainer().step), expected)


@pytest.mark.parametrize("micro_batch", [None, 6])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (lambda batch: batch["x"] - batch["x"].mean(0), "Records meet in mean"),
        (lambda batch: batch["x"] + batch["x"].roll(1, 0), "Records meet in add"),
        (lambda batch: batch["x"].flip(0), "changed places"),
        (lambda batch: batch["x"] / len(batch["x"]), "size of its batch"),
        (lambda batch: batch["x"] / batch["x"].max().item(), "batch|through Python"),
    ],
    ids=["mean", "neighbours", "order", "size", "Python"],
)
def test_two_peoples_rows_may_not_meet(inputs, message, micro_batch):
    clinic = Clinic(crops=True, inputs=inputs)
    trainer, before = clinic.trainer(micro_batch=micro_batch), weights(clinic.model)
    with pytest.raises(eg.SamplesInteract, match=message):
        trainer.step()
    assert trainer.epsilon() == 0
    assert torch.equal(weights(clinic.model), before)


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_texts_may_be_padded_but_not_sorted(kind):
    torch.manual_seed(0)
    model = nn.Embedding(9, 2, padding_idx=0).double()
    texts = [{"ids": kind([1 + n % 8] * (1 + n * 5 % 7))} for n in range(len(IDS))]

    def padded(rows):
        if kind is list:
            return torch.tensor([row["ids"] + [0] * (7 - len(row["ids"])) for row in rows])
        return pad_sequence([row["ids"] for row in rows], batch_first=True)

    def losses(ids):
        return model(ids).sin().sum((1, 2))

    def by_length(rows):
        return padded(sorted(rows, key=lambda row: len(row["ids"])))

    with pytest.raises(eg.SamplesInteract, match="changed places"):
        trainer_of(model, texts, losses, collate_fn=by_length).step()
    own = (padded([x for x, id in zip(texts, IDS, strict=True) if id == p]) for p in set(IDS))
    rows = [torch.autograd.grad(losses(ids).mean(), model.weight)[0].flatten() for ids in own]
    moved = movement(model, trainer_of(model, texts, losses, collate_fn=padded).step)
    torch.testing.assert_close(moved, clipped(torch.stack(rows), 1.0).sum(0))


def test_monai_crops_with_dice():
    monai = pytest.importorskip("monai")
    torch.manual_seed(0)
    scans = [{"x": x, "y": (x > 0).double()} for x in torch.randn(len(IDS), 1, 6, 6).double()]
    # Crops of the whole scan, so that the oracle knows them.
    crop = monai.transforms.RandSpatialCropSamplesd(["x", "y"], (6, 6), num_samples=2)
    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 3))
    model, rows, losses = model.double(), [], eg.per_record(criterion)
    for person in set(IDS):
        own = default_collate([x for x, id in zip(scans, IDS, strict=True) if id == person])
        grads = torch.autograd.grad(criterion(model(own["x"]), own["y"]), model.parameters())
        rows.append(torch.cat([grad.flatten() for grad in grads]))
    trainer = trainer_of(
        model,
        monai.data.Dataset(scans, crop),
        lambda batch: losses(model(batch["x"]), batch["y"]),
        collate_fn=monai.data.list_data_collate,
        micro_batch=8,
    )
    torch.testing.assert_close(movement(model, trainer.step), clipped(torch.stack(rows), 1).sum(0))


@pytest.mark.parametrize(
    "ids",
    [
        np.array(["b", "a", "b"]),
        pd.Series(["b", "a", "b"], index=[2, 0, 1], dtype="category"),
        torch.tensor([7, 3, 7]),
        list(torch.tensor([7, 3, 7])),
        [7, np.int64(3), 7.0],
        np.array([[1, 2], [1, 3], [1, 2]]),
        [("site", torch.tensor(1)), ("site", 2), ("site", 1)],
    ],
    ids=lambda ids: type(ids).__name__,
)
def test_ids_come_in_any_form(ids):
    rows = torch.eye(3, dtype=torch.float64)
    assert linear_trainer(rows, user_ids=ids, batch_size=2, steps=1)[1]().tolist() == [0.5, 1, 0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user_ids": [1, 2]}, "2 ids, but the dataset has 3"),
        ({"user_ids": "abc"}, "user_ids is a str"),
        ({"user_ids": {0: 1, 1: 1, 2: 2}}, "user_ids is a dict"),
        ({"user_ids": [1, {}, 2]}, "cannot be hashed"),
        ({"user_ids": [1, None, 2]}, r"\[1\] is missing"),
        ({"user_ids": np.array([1, 2, np.nan])}, r"\[2\] is missing"),
        ({"user_ids": pd.Series([1, None, 2], dtype="Int64")}, r"\[1\] is missing"),
        ({"user_ids": ["a", "b", "a "]}, r"\[0\] and user_ids\[2\] differ only"),
        ({"user_ids": [1.0, "1", 2]}, "differ only"),
        ({"user_ids": [1, 1, 2], "batch_size": 3}, "only 2 people"),
        ({"user_ids": [1, 1, 2], "max_per_user": 0}, "max_per_user must be"),
        ({"max_per_user": 2}, "needs user_ids"),
    ],
)
def test_bad_ids_are_refused(options, message):
    with pytest.raises(eg.InvalidArgument, match=message):
        linear_trainer(torch.eye(3), **{"batch_size": 1, "steps": 1} | options)


def test_a_run_resumes_only_with_the_same_unit(tmp_path):
    def built(**changes):
        clinic = Clinic()
        options = {"batch_size": 2, "steps": 4, "max_per_user": 2, "noise_multiplier": 1.0}
        return clinic.model, clinic.trainer(seed=0, **options | changes)

    (model, trainer), path = built(), tmp_path / "run.pt"
    trainer.step()
    trainer.save(path)
    trainer.fit(progress=False)
    assert b"patient" not in path.read_bytes()
    resumed_model, resumed = built()
    resumed.load(path)
    resumed.fit(progress=False)
    assert torch.equal(weights(resumed_model), weights(model))
    assert resumed.epsilon() == trainer.epsilon()
    items = {"user_ids": None, "max_per_user": None}
    for changes, message in [
        ({"max_per_user": 3}, "max_per_user is 2"),
        (items, "number of people is 5 in the file"),
    ]:
        with pytest.raises(eg.EachgradError, match=message):
            built(**changes)[1].load(path)
    built(**items)[1].save(path)
    with pytest.raises(eg.EachgradError, match="number of people is None in the file"):
        resumed.load(path)


def test_a_checkpoint_tells_nothing_of_who_has_which_items(tmp_path):
    def saved(ids):
        options = {"batch_size": 2, "steps": 4, "noise_multiplier": 1.0, "user_ids": ids}
        Clinic().trainer(**options).save(tmp_path / "run.pt")
        contents = torch.load(tmp_path / "run.pt")
        return repr({key: value for key, value in contents.items() if key != "model"})

    assert saved(IDS) == saved([*IDS[:-1], IDS[1]])


def test_sorting_plain_text_is_found_by_comparison():
    def by_length(texts):
        return torch.tensor([[len(text)] for text in sorted(texts, key=len)], dtype=torch.float64)

    model, texts = nn.Linear(1, 1).double(), ["a" * (1 + n * 5 % 7) for n in range(len(IDS))]
    with pytest.raises(eg.SamplesInteract):
        trainer_of(model, texts, lambda x: model(x).sin()[:, 0], collate_fn=by_length).step()
