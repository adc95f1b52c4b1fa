"""The conventions of docs/architecture.md, read from the source. import-linter holds the layers."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "src" / "eachgrad"
READERS_OF_TORCH = {
    "internals",
    "releases",
    "graph.nodes",
    "kernels.full_precision",
    "parallel.fsdp.units",
}
# torch's tensors and modules have these too, so a class of ours cannot vouch for them.
ALSO_TORCHS = {"_version", "_base", "_parameters", "_buffers", "_modules"}
OPERATORS = {
    *("_foreach_sub_", "_foreach_div_", "_foreach_copy_", "_assert_async", "_grouped_mm"),
    *("_index_put_impl_", "_native_batch_norm_legit", "_unsafe_index_put"),
}
PYTHONS = {"_replace", "_make", "_asdict", "_fields", "_getframe"}
TORCHMETRICS = {"_computed"}
REGISTRIES = {"derives": "graph", "routes": "graph", "add_rule": "rules"}


@pytest.fixture(scope="module")
def modules():
    trees = {}
    for path in sorted(ROOT.rglob("*.py")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        tree = trees[name] = ast.parse(path.read_text(encoding="utf-8"))
        tree.nodes = list(ast.walk(tree))  # Walking takes longer than any test.
    return trees


def package(module):
    """Each drop-in is one of its own."""
    return ".".join(module.split(".")[: 2 if module.startswith("compat.") else 1])


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def imports(tree):
    """Each imported name in full, with the name that it is given."""
    for node in tree.nodes:
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + x.name, x.asname or x.name.split(".")[0]) for x in node.names)


def defined(tree):
    for node in tree.nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
                yield node.attr


def private_attributes(tree):
    """Those of other objects than ``self``. An operator's name is no attribute."""
    for node in tree.nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_operator = owner.endswith("aten") or (owner == "torch" and node.attr in OPERATORS)
            if owner not in ("self", "cls", "super()") and not is_operator:
                yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            name = node.args[1]
            if isinstance(name, ast.Constant) and is_private(name.value):
                yield name.value
            elif isinstance(name, ast.JoinedStr) and ast.unparse(name).startswith("f'_"):
                yield ast.unparse(name)


def test_a_module_has_an_underscore_only_where_it_stands_among_public_ones(modules):
    marked = {name for name in modules if any(map(is_private, name.split(".")))}
    assert {name for name in marked if not name.startswith(("nn.", "compat."))} == set()
    assert {name for name in modules.keys() - marked if name.startswith("nn.")} == {"nn.functional"}


def test_private_names_are_imported_only_within_their_package(modules):
    faults = [
        (module, path)
        for module, tree in modules.items()
        for path, _ in imports(tree)
        if any(map(is_private, path.split(".")))
        and not path.startswith(f"eachgrad.{package(module)}.")
        and not (path.startswith("torch.") and module in READERS_OF_TORCH)
        and not (path.startswith("lightning.") and module == "integrations.lightning")
    ]
    assert faults == []


def test_private_attributes_are_read_only_within_their_package(modules):
    own = defaultdict(set)
    for module, tree in modules.items():
        own[package(module)].update(defined(tree))
    faults = [
        (module, name)
        for module, tree in modules.items()
        if module not in {*READERS_OF_TORCH, "integrations.lightning"}
        for name in set(private_attributes(tree)) - PYTHONS - TORCHMETRICS
        if name in ALSO_TORCHS or name not in own[package(module)]
    ]
    assert faults == []


def test_importing_sets_nothing_in_another_package(modules):
    faults = []
    for module, tree in modules.items():
        prefix = f"eachgrad.{package(module)}."
        foreign = {name for path, name in imports(tree) if not path.startswith(prefix)}
        for node in tree.nodes:
            if isinstance(node, ast.Call):  # It may register its own Functions, but no node's name.
                home = REGISTRIES.get(ast.unparse(node.func).split(".")[-1], package(module))
                if home != package(module) and not all(isinstance(x, ast.Name) for x in node.args):
                    faults.append((module, node.lineno))
            elif isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store:
                owner = node.value
                while isinstance(owner, ast.Attribute | ast.Subscript):
                    owner = owner.value
                if getattr(owner, "id", None) in foreign:
                    faults.append((module, node.lineno))
    assert faults == []


def test_imports_make_no_circle_even_inside_functions(modules):
    needs = defaultdict(set)
    for module, tree in modules.items():
        for path, _ in imports(tree):
            if path.startswith("eachgrad."):
                name = path.removeprefix("eachgrad.")
                needs[module].add(name if name in modules else name.rpartition(".")[0])
    needs["parallel.collectives"].remove("parallel.per_sample")  # The page gives the reason.
    TopologicalSorter(needs).prepare()


def test_a_name_of_a_class_or_a_type_has_one_meaning(modules):
    meanings = defaultdict(set)
    for module, tree in modules.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                meanings[node.name.lstrip("_")].add(module)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                is_type = name[0].isupper() and not name.isupper()
                if is_type and not isinstance(node.value, ast.Call):
                    meanings[name].add(ast.unparse(node.value))
    # Users reach these by their modules' names.
    assert {name: found for name, found in meanings.items() if len(found) > 1} == {
        "Report": {"export.report", "privacy.report"},
        "Trainer": {"integrations.lightning", "integrations.transformers"},
    }


@pytest.mark.parametrize(
    ("name", "home"), [("Integral", "arguments"), ("fsync", "files"), ("synchronize", "kernels")]
)
def test_a_small_job_is_written_once(modules, name, home):
    def uses(tree):
        return any(getattr(x, "id", getattr(x, "attr", None)) == name for x in tree.nodes)

    assert {package(module) for module, tree in modules.items() if uses(tree)} == {home}
