import io
from pathlib import Path

import opacus
import pytest
import torch
from torch.testing import assert_close

from eachgrad import EachgradError, InvalidArgument
from eachgrad.compat.opacus import PrivacyEngine
from tests.privacy.opacus_loop import Loop, spent

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
FIXTURE = Path(__file__).parent / "fixtures" / "engine-v1.pt"


def saved_by(engine, path):
    loop = Loop(engine=engine, noise_multiplier=1.0)
    loop.epoch()
    parts = {"module": loop.model, "optimizer": loop.optimizer}
    engine.save_checkpoint(path=path, checkpoint_dict={"epoch": 1}, **parts)
    return loop


@pytest.mark.parametrize("source", ["path", "buffer", "opacus", "fixture"])
def test_checkpoints(source, tmp_path):
    file = {"buffer": io.BytesIO(), "fixture": FIXTURE}.get(source, tmp_path / "run.pt")
    if source != "fixture":
        saved_by(opacus.PrivacyEngine() if source == "opacus" else PrivacyEngine(), file)
    if source == "buffer":
        file.seek(0)
    loop = Loop(noise_multiplier=1.0)
    rest = loop.engine.load_checkpoint(path=file, module=loop.model, optimizer=loop.optimizer)
    assert (rest["epoch"], len(loop.optimizer.state)) == (1, 4)
    assert_close(dict(loop.model.state_dict()), dict(rest["module_state_dict"]))
    loop.epoch()
    assert loop.engine.get_epsilon(1e-5) == pytest.approx(spent(2, rate=1.0))


def test_loading_never_lowers_epsilon_and_never_unpickles(tmp_path):
    loop = saved_by(PrivacyEngine(), tmp_path / "run.pt")
    loop.epoch()
    parts = {"path": tmp_path / "run.pt", "module": loop.model, "optimizer": loop.optimizer}
    loop.engine.load_checkpoint(**parts)
    assert loop.engine.get_epsilon(1e-5) == spent(2, rate=1.0)
    with pytest.raises(InvalidArgument, match="weights_only"):
        loop.engine.load_checkpoint(**parts, torch_load_kwargs={"weights_only": False})


def test_a_part_is_never_passed_over_in_silence(tmp_path):
    loop, path = saved_by(PrivacyEngine(), tmp_path / "run.pt"), tmp_path / "run.pt"
    assert loop.engine.load_checkpoint(path=path, module=loop.model)["optimizer_state_dict"]
    loop.engine.save_checkpoint(path=path, module=loop.model)
    fresh = Loop()
    with pytest.raises(EachgradError, match="saved without optimizer"):
        fresh.engine.load_checkpoint(path=path, module=fresh.model, optimizer=fresh.optimizer)
    assert len(fresh.engine.accountant) == 0


def test_a_whole_model_that_the_first_release_saved_still_runs():
    model = torch.load(FIXTURE.with_name("opacus-whole-model-v1.pt"), weights_only=False)
    assert model(torch.ones(1, 2)).item() == 6
    assert list(model.state_dict()) == ["_module.weight", "_module.bias"]
