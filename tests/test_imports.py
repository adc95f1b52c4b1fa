"""What each import loads, in one new interpreter. No optional package is among it."""

import json
import os
import subprocess
import sys

# By eachgrad or by torch. Numba is required too, but waits for the first kernel.
REQUIRED = {"eachgrad", "filelock", "mpmath", "numpy", "sympy", "torch", "tqdm"}
STAGES = {
    "package": "import eachgrad, eachgrad.cli, eachgrad.integrations",
    "torch": "import torch",
    "engine": "from eachgrad import per_sample",
    "the rest": "from eachgrad import *; from eachgrad import nn, parallel, privacy, rules",
    "torch's compiler": "import torch._dynamo",  # Any optimiser loads it.
    "drop-ins": """
import importlib, pkgutil, eachgrad.compat
for module in pkgutil.walk_packages(eachgrad.compat.__path__, "eachgrad.compat."):
    importlib.import_module(module.name)
""",
}
SCRIPT = """
import json, sys
loaded = {}
for stage, code in json.loads(sys.argv[1]).items():
    before = set(sys.modules)
    exec(code, {})
    new = set(sys.modules) - before
    loaded[stage] = [name for name in new if getattr(sys.modules[name], "__spec__", None)]
print(json.dumps(loaded))
"""


def packages(modules):
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names


def test_imports_load_only_what_they_need():
    command = [sys.executable, "-c", SCRIPT, json.dumps(STAGES)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = json.loads(subprocess.check_output(command, env=environment, timeout=300))
    assert packages(loaded["package"]) == {"eachgrad"}
    assert not {"eachgrad.nn", "eachgrad.parallel", "eachgrad.privacy"} & {*loaded["engine"]}
    for stage in ("engine", "the rest", "drop-ins"):
        assert packages(loaded[stage]) <= REQUIRED
    assert "eachgrad.compat.backpack.utils.examples" in loaded["drop-ins"]
    assert "eachgrad.compat.opacus.accountants" in loaded["drop-ins"]
