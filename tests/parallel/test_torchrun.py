"""The manual's script, under the real launcher."""

import os
import subprocess
import sys

import torch

from tests.test_docs import EXAMPLE, ROOT


def test_the_manuals_script_trains_and_saves(tmp_path):
    (tmp_path / "train.py").write_text(EXAMPLE.search((ROOT / "docs/parallel.md").read_text())[1])
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "EACHGRAD_TUNED_KERNELS": "0"}
    finished = subprocess.run(
        [*launcher, "train.py", "height"],
        cwd=tmp_path,
        env=os.environ | settings | {"PYTHONPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    saved = torch.load(tmp_path / "run.pt", weights_only=True)
    assert list(saved["ledger"].values()) == [5]
    assert saved["model"]["0.weight"].shape == (8, 1, 3, 3)
