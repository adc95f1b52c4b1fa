"""What `check-install` runs in each new environment: `installed.py SOURCE TORCH EXTRA`."""

import json
import os
import runpy
import subprocess
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import eachgrad as eg

SOURCE, TORCH, EXTRA = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
PACKAGE = Path(eg.__file__).parent
BUDGET = {"max_norm": 1.0, "delta": 1e-5, "epsilon": 8.0}


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def command(*arguments):
    program = Path(sys.prefix, "bin", "eachgrad")
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def budget_command():
    sizes = ["--dataset-size", "100", "--batch-size", "10", "--steps", "1"]
    return command("budget", *sizes, "--delta", "1e-5", "--noise-multiplier", "5", "--json")


def assert_trains(model, train):
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    with eg.tuned_kernels(EXTRA == "privacy"):  # Nothing is cached, so once is enough.
        train()
    after = nn.utils.parameters_to_vector(model.parameters())
    assert after.isfinite().all()
    assert not torch.equal(before, after)


def gradients():
    model = nn.Sequential(
        nn.Conv2d(16, 16, 3, padding=1), eg.nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 3)
    )
    images = torch.randn(32, 16, 16, 16)

    def losses():
        return model(images).square().mean((1, 2, 3))

    assert "Winograd" in eg.explain(losses(), model).parameters["0.weight"].kernel
    assert eg.check(losses(), model) < 1e-4
    assert "budget" in command("--help")
    assert "'privacy' extra" in budget_command()
    assert "'export' extra" in command("onnx", "inspect", "model.onnx")


def privacy():
    model, records = nn.Linear(3, 1), torch.randn(32, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = eg.PrivateTrainer(
        model, optimizer, records, lambda x: model(x)[:, 0], batch_size=16, steps=1, **BUDGET
    )
    assert_trains(model, trainer.fit)
    assert 7 < trainer.epsilon() <= 8
    assert 0 < json.loads(budget_command())["epsilon"] < 1


def curvature():
    model, x = nn.Linear(3, 1, bias=False), torch.randn(8, 3)
    operator = eg.ggn(model(x), torch.zeros(8, 1), nn.MSELoss(), model).linear_operator()
    found = torch.as_tensor(operator @ torch.ones(3).numpy())
    torch.testing.assert_close(found, (2 / 8 * x.T @ x).sum(1))


def export():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8))
    assert eg.export.to_onnx(model, torch.randn(1, 3, 8, 8), "model.onnx").error < 1e-4
    assert "GroupNormalization" in command("onnx", "inspect", "model.onnx")


def transformers():
    from eachgrad.integrations.transformers import Trainer

    # isort: split
    from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
    trainer = Trainer(
        model=model,
        args=TrainingArguments("run", per_device_train_batch_size=8, max_steps=1),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (16, 6))],
        privacy=BUDGET,
    )
    assert_trains(model, trainer.train)
    assert 7 < trainer.epsilon() <= 8


def lightning():
    from eachgrad.integrations.lightning import Trainer

    # isort: split
    from lightning import LightningModule

    class Regression(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch, batch_idx):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, trainer = Regression(), Trainer(max_epochs=1, privacy=BUDGET)
    assert_trains(model, lambda: trainer.fit(model, DataLoader(torch.randn(32, 3), 16)))
    assert 7 < trainer.epsilon() <= 8


def examples():
    """The demo takes minutes, so this stops once it has read its scans and drawn one."""
    sys.path.insert(0, str(SOURCE / "examples"))
    demo = runpy.run_path(str(SOURCE / "examples/private_unet.py"))
    tiles = demo["mri_tiles"]
    _, slices = tiles.split(tiles.load(tiles.template("t1"), tiles.template("wm")))
    demo["save_picture"](slices, {"Mask": slices.masks}, Path("scan.png"))
    assert Path("scan.png").read_bytes().startswith(b"\x89PNG")


# Each extra's job, and a package that it cannot do without.
JOBS = {
    "": (gradients, "numba"),
    "privacy": (privacy, "dp_accounting"),
    "curvature": (curvature, "scipy"),
    "export": (export, "onnx"),
    "transformers": (transformers, "transformers"),
    "lightning": (lightning, "lightning"),
    "examples": (examples, "nilearn"),
}


def assert_missing_extras_are_named():
    for extra, (job, package) in JOBS.items():
        if extra == "examples" or find_spec(package):
            assert EXTRA or extra in ("", "examples"), f"{package} came without its extra"
            continue
        try:
            job()
        except ModuleNotFoundError as error:
            message = str(error)
        else:
            message = "no error"
        assert f"'{extra}' extra" in message, f"{extra}: {message}"


assert PACKAGE.is_relative_to(Path(sys.prefix).resolve()), PACKAGE
assert not os.access(PACKAGE, os.W_OK)
assert (PACKAGE / "py.typed").exists()
assert not files_in(SOURCE / "src/eachgrad") ^ files_in(PACKAGE), "A file is missing, or added."
assert TORCH.exists(), "pip has replaced torch."
assert distribution("torch").locate_file("") == TORCH.parent, "pip has added another torch."
torch.manual_seed(0)
JOBS[EXTRA][0]()
assert_missing_extras_are_named()
