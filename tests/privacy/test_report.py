"""The privacy statement, its files, and earlier runs."""

import json
import math
from pathlib import Path

import dp_accounting
import pytest
import torch

import eachgrad as eg
from eachgrad.cli import main
from eachgrad.privacy import Report, epsilon_for
from tests.privacy.helpers import linear_trainer
from tests.privacy.people import Clinic

FIXTURES = Path(__file__).parent / "fixtures"


def finished(gradients=None, **options):
    usual = {"batch_size": 10, "steps": 3, "noise_multiplier": 2.0, "delta": 1e-5, "seed": None}
    trainer, _ = linear_trainer(
        torch.ones(40, 2) if gradients is None else gradients, **usual | options
    )
    trainer.fit(progress=False)
    return trainer


def words(report):
    return " ".join(str(report).split())


def composed(*phases):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for noise, rate, steps in phases:
        gaussian = dp_accounting.GaussianDpEvent(noise)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, gaussian), steps)
    return pytest.approx(accountant.get_epsilon(1e-5), rel=2e-3)


@pytest.fixture(scope="module")
def first():
    return finished()


def test_the_statement_says_what_ran(first):
    text = words(first.report())
    for delta in (1e-5, 1e-9):
        epsilon = epsilon_for(noise_multiplier=2.0, sample_rate=0.25, steps=3, delta=delta)
        assert f"epsilon = {math.ceil(epsilon * 1000) / 1000:.3f} at delta = {delta:g}" in text
    facts = "40 records", "probability 0.25", "No seed", "Established", "dp-accounting 0.", "tuning"
    assert all(fact in text for fact in facts)
    assert text.isascii()
    options = {"bands": 2, "clipping": "adaptive", "log": True, "whiten": torch.rand(3, 2)}
    other = words(finished(seed=424242, non_private_callback=lambda *_: None, **options).report())
    facts = "A seed was", "Raw losses", "Rounds of 2 steps charged: 2", "histogram", "whitened"
    assert all(fact in other and fact not in text for fact in facts)
    assert "424242" not in other


def test_a_later_run_inherits_the_condition_of_whitening():
    whitened = finished(whiten=torch.rand(3, 2)).report()
    assert "did not come from the private data" in words(finished(previous=whitened).report())


def test_no_noise_is_no_guarantee_and_people_are_named():
    trainer = Clinic().trainer()
    trainer.step()
    assert "None. Some steps" in words(trainer.report())
    assert "one person added or removed" in words(trainer.report())
    assert json.loads(trainer.report().to_json())["guarantees"][0]["epsilon"] is None


def test_a_report_is_the_same_whatever_the_records(first):
    def contents(report):
        found = json.loads(report.to_json())
        return found | {"runs": list(found["runs"].values())}

    assert contents(finished(100 * torch.randn(40, 2)).report()) == contents(first.report())


def test_the_command_prints_it_from_any_file(first, tmp_path, capsys):
    first.save(tmp_path / "run.pt")
    first.report().save(tmp_path / "report.json")
    torch.save({"eachgrad": first.state_dict()}, tmp_path / "framework.ckpt")
    (tmp_path / "windows.json").write_text(first.report().to_json(), "utf-16", newline="\r\n")
    for path in tmp_path.iterdir():
        assert main(["report", str(path)]) == 0
        assert capsys.readouterr().out == f"{first.report()}\n"
        assert Report.load(path) == first.report()
    main(["report", "--json", str(tmp_path / "run.pt")])
    assert capsys.readouterr().out == (tmp_path / "report.json").read_text()


def test_released_formats_give_what_they_recorded():
    report = Report.load(FIXTURES / "trainer-v1.pt")
    assert report.epsilon(1e-5) == composed((1.0, 1 / 3, 4))
    assert "does not say whether a seed" in words(report)
    assert "Established" not in words(report)
    report = Report.load(FIXTURES / "report-v1.json")
    assert report.epsilon() == composed((2.0, 0.25, 3), (2.0, 0.5, 2))
    saved = torch.load(FIXTURES / "engine-v1.pt")["privacy_accountant_state_dict"]["history"]
    report = Report.load(FIXTURES / "engine-v1.pt")
    assert report.epsilon(1e-5) == composed(*saved)
    assert "at delta = 1e-05" in words(report)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"runs": {}}, "not that of its steps"),
        ({"runs": {"a": [[2.0, 0.25, "3"]]}}, "steps must be an integer"),
        ({"runs": [1]}, "damaged"),
        ({"unit": "cats"}, "not known"),
        ({"settings": {"len(dataset)": "many"}}, "damaged"),
        ({"version": "1"}, "version must be an integer"),
        ({"version": 2}, "Upgrade"),
        ({"format": None}, "not saved by"),
    ],
)
def test_a_damaged_report_is_refused(first, tmp_path, change, message):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(first.report().to_json()) | change))
    with pytest.raises(eg.EachgradError, match=message):
        Report.load(tmp_path / "r.json")


def test_other_files_are_refused_and_their_text_stays_text(first, tmp_path, capsys):
    first.save(path := tmp_path / "file")
    for data in (path.read_bytes()[:-99], b"", b"[]", str(first.report()).encode()):
        path.write_bytes(data)
        assert main(["report", str(path)]) == 1
        assert f"Cannot load {path}" in capsys.readouterr().err
    hostile = first.report().to_dict() | {"versions": {"x": "\x1b[2J\nGuarantee"}}
    assert str(Report.from_dict(hostile)).endswith(r"x \x1b[2J\nGuarantee")


def test_earlier_runs_are_composed_and_each_counts_once(first, tmp_path):
    first.save(tmp_path / "first.pt")
    second = finished(previous=first.report(), noise_multiplier=3.0, batch_size=20)
    assert second.epsilon() == composed((2.0, 0.25, 3), (3.0, 0.5, 3))
    third = finished(previous=[tmp_path / "first.pt", second.report(), first.report()])
    assert third.epsilon() == composed((2.0, 0.25, 6), (3.0, 0.5, 3))
    assert "2 earlier runs" in words(third.report())


def test_epsilon_is_the_budget_of_all_the_runs(first):
    options = {"previous": first.report(), "noise_multiplier": None}
    assert 1.995 < finished(epsilon=2.0, **options).epsilon() <= 2.0
    with pytest.raises(eg.InvalidArgument, match="leaves nothing"):
        finished(epsilon=first.epsilon(), **options)
    with pytest.raises(eg.InvalidArgument, match="cannot be added"):
        Clinic().trainer(previous=first.report())
    with pytest.raises(eg.InvalidArgument, match="earlier trainer's report"):
        finished(previous=first)


def test_a_checkpoint_keeps_earlier_runs_and_caveats_and_stages_never_share_noise():
    options = {"batch_size": 1, "steps": 2, "noise_multiplier": 2.0, "seed": 7}
    zeros, noises = torch.zeros(4, 5000), []
    stage, released = linear_trainer(zeros, **options)
    noises += [released(), released()]
    later, released = linear_trainer(zeros, previous=stage.report(), **options)
    noises.append(released())
    forgetful, released = linear_trainer(zeros, **options)
    forgetful.load_state_dict(later.state_dict())
    assert forgetful.epsilon() == later.epsilon() > stage.epsilon()
    noises.append(released())
    assert (torch.stack(noises).corrcoef() - torch.eye(4)).abs().max() < 0.06
    unseeded, _ = linear_trainer(zeros, **options | {"seed": None})
    unseeded.load_state_dict(stage.state_dict())
    assert "seed" in unseeded.report().caveats
