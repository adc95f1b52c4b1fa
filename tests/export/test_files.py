"""Damaged files and external data, and the command line."""

import contextlib
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from eachgrad import EachgradError, InvalidArgument, export
from eachgrad.cli import main
from eachgrad.export.forms import TARGETS
from tests.export.graphs import Norm, instance_form, save
from tests.export.runtimes import error, onnx_runtime

NORM = Norm(groups=4, channels=512, spatial=(3,))


def with_external_data(folder, model=None):
    folder.mkdir(exist_ok=True)
    path = folder / "in.onnx"
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model or instance_form(NORM), path, save_as_external_data=True, **options)
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    path.write_bytes(model.SerializeToString())


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_works(path):
    x = NORM.inputs()[0]
    assert error(onnx_runtime(path)(x)[0], NORM.expected(x)) < 1e-5


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole, source = instance_form(Norm()).SerializeToString(), tmp_path / "in.onnx"
    destination = tmp_path / "out.onnx"
    destination.write_text("kept")
    for length in range(len(whole)):
        source.write_bytes(whole[:length])
        with pytest.raises(InvalidArgument, match="not an ONNX model, or is truncated"):
            export.convert(source, destination)
    assert destination.read_text() == "kept"
    assert names_in(tmp_path) == ["in.onnx", "out.onnx"]


def test_a_damaged_file_gives_a_valid_model_or_a_clear_error(tmp_path):
    whole, generator = instance_form(Norm()).SerializeToString(), np.random.default_rng(0)
    source, destination = tmp_path / "in.onnx", tmp_path / "out.onnx"
    for place in generator.integers(len(whole), size=150):
        source.write_bytes(whole[:place] + generator.bytes(1) + whole[place + 1 :])
        with contextlib.suppress(EachgradError):
            onnx.checker.check_model(export.convert(source, destination).path)
    assert names_in(tmp_path) == ["in.onnx", "out.onnx"]


@pytest.mark.parametrize("content", [b"PK\x03\x04 a checkpoint", b"{}"])
def test_other_files_are_refused(content, tmp_path):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(InvalidArgument, match=r"model\.json is not an ONNX model"):
        export.inspect(tmp_path / "model.json")


@pytest.mark.parametrize("name", ["in.onnx", "weights.bin"])
@pytest.mark.parametrize("command", ["onnx inspect {}", "tensorrt build {} engine"])
def test_a_git_lfs_pointer_is_named(command, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(with_external_data(tmp_path).parent)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"
    (tmp_path / name).write_text(pointer)
    assert main(command.format("in.onnx").split()) == 1
    assert re.search(rf"{name}.* is a Git LFS pointer.*git lfs pull", capsys.readouterr().err)


def test_a_folder_is_answered_with_its_models(tmp_path):
    source = with_external_data(tmp_path / "onnx")
    with pytest.raises(InvalidArgument, match=f"it is a folder.*{re.escape(str(source))}"):
        export.inspect(tmp_path)


def in_the_hub_cache(cache, shared):
    """As huggingface_hub lays a repository out, with or without its cache-wide store."""
    blobs, snapshot = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/main/onnx"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    with_external_data(snapshot)
    for digest, name in [("aa11", "in.onnx"), ("bb22", "weights.bin")]:
        (snapshot / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
        if shared:
            (store := cache / "blobs" / digest[:2]).mkdir(parents=True)
            (blobs / digest).rename(store / digest)
            (blobs / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return snapshot / "in.onnx"


@pytest.mark.parametrize("shared", [False, True])
def test_a_model_in_the_hugging_face_cache_is_read(shared, tmp_path):
    source = in_the_hub_cache(tmp_path / "hub", shared)
    assert export.inspect(source).forms == {"instance norm": 1}
    report = export.convert(source, tmp_path / "out.onnx")
    with pytest.raises(InvalidArgument, match="would overwrite"):
        export.convert(source, source.with_name("weights.bin").resolve())

    blob = tmp_path / "hub/models--a--b/blobs/bb22"
    outside = blob.resolve().rename(tmp_path / "outside.bin")
    blob.unlink(missing_ok=True)
    blob.symlink_to(outside)
    with pytest.raises(InvalidArgument, match="outside the model's folder"):
        export.inspect(source)
    assert_works(report.path)


def test_external_data_moves_with_the_model(tmp_path):
    source = with_external_data(tmp_path / "from")
    (tmp_path / "to").mkdir()
    report = export.convert(source, tmp_path / "to" / "out.onnx")
    inline = export.convert(source, tmp_path / "inline.onnx", external_data=False)
    (source.parent / "weights.bin").unlink()
    assert names_in(tmp_path / "to") == ["out.onnx", "out.onnx.data"]
    assert names_in(tmp_path) == ["from", "inline.onnx", "to"]
    assert report.forms == {"GroupNormalization": 1}
    assert_works(report.path)
    assert_works(inline.path)


def test_external_data_in_an_attribute_is_carried_over(tmp_path):
    model = instance_form(NORM)
    model.graph.node[-1].output[0] = "z"
    zero = onnx.numpy_helper.from_array(np.zeros((512, 1), np.float32), "zero")
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["zero"], value=zero))
    model.graph.node.append(onnx.helper.make_node("Sub", ["z", "zero"], ["y"]))
    source = with_external_data(tmp_path / "from", model)
    assert_works(export.convert(source, tmp_path / "out.onnx").path)


@pytest.mark.parametrize("name", ["old.onnx", "backup.bin", "other/model.onnx"])
def test_the_replaced_models_data_is_kept_for_its_copies(name, tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    export.convert(save(instance_form(NORM), path), path, external_data=True)
    (tmp_path / "other").mkdir()
    backup, before = shutil.copy(path, tmp_path / name), data.read_bytes()
    path.chmod(0o600)
    (note,) = export.convert(path, path, target="onnxruntime").notes
    assert note.startswith(f"{data} held the replaced model's weights")
    assert data.read_bytes() == before
    assert_works(shutil.copy(backup, tmp_path / "restored.onnx"))
    assert_works(path)
    assert (tmp_path / "model.onnx.1.data").stat().st_mode == path.stat().st_mode


def test_the_sources_weights_are_never_overwritten(tmp_path):
    source, weights = with_external_data(tmp_path), tmp_path / "weights.bin"
    before = weights.read_bytes()
    with pytest.raises(InvalidArgument, match="would overwrite"):
        export.convert(source, weights)
    with pytest.raises(InvalidArgument, match="would overwrite"):
        export.to_tensorrt(source, weights, shapes={"x": NORM.shape})
    assert weights.read_bytes() == before


def test_a_failure_before_the_last_rename_keeps_the_old_model_and_its_data(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    export.convert(save(instance_form(NORM), path), path, external_data=True)
    other = save(instance_form(Norm(channels=1024, groups=2)), tmp_path / "other.onnx")
    replace = type(path).replace

    def fail_on_the_model(self, target):
        if target == path:
            raise OSError("disk full")
        return replace(self, target)

    monkeypatch.setattr(type(path), "replace", fail_on_the_model)
    with pytest.raises(OSError, match="disk full"):
        export.convert(other, path, external_data=True)
    assert names_in(tmp_path) == ["model.onnx", "model.onnx.data", "other.onnx"]
    assert_works(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_data_outside_the_models_folder_is_not_read(way, tmp_path):
    source = with_external_data(tmp_path / "model")
    outside = (source.parent / "weights.bin").rename(tmp_path / "outside.bin")
    if way == "link":
        (source.parent / "weights.bin").symlink_to(outside)
    else:
        relocate(source, "../outside.bin" if way == "parent" else str(outside))
    with pytest.raises(InvalidArgument, match="outside the model's folder"):
        export.convert(source, tmp_path / "out.onnx")
    assert names_in(tmp_path) == ["model", "outside.bin"]


def test_missing_or_short_data_is_named(tmp_path):
    source = with_external_data(tmp_path)
    os.truncate(tmp_path / "weights.bin", 100)
    with pytest.raises(InvalidArgument, match=r"'weights\.bin', which is truncated"):
        export.inspect(source)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(InvalidArgument, match=r"'weights\.bin', which is missing"):
        export.inspect(source)


@pytest.mark.parametrize("opset", [13, 18])
def test_names_and_metadata_are_kept(opset, tmp_path):
    model = instance_form(NORM, opset)
    model.doc_string = "About"
    onnx.helper.set_model_props(model, {"licence": "CC0"})
    source = save(model, tmp_path / "in.onnx")
    before, after = export.inspect(source), export.convert(source, tmp_path / "out.onnx")
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    result = onnx.load(after.path)
    assert (result.doc_string, result.metadata_props) == ("About", model.metadata_props)


@pytest.mark.parametrize("target", TARGETS)
def test_the_commands_convert_and_inspect(target, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(instance_form(NORM), "in.onnx")
    assert main(["onnx", "convert", "in.onnx", "out.onnx", "--target", target, "--opset=22"]) == 0
    form = "centred instance norm" if target == "onnxruntime" else "GroupNormalization"
    assert f"1 x instance norm -> {form}" in capsys.readouterr().out
    assert_works("out.onnx")

    assert main(["onnx", "inspect", "out.onnx", "--layers"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith("out.onnx: opset 22 input x: float32 [N, 512, D]")
    assert f"4 512 0.00098 {form}" in printed


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        ("absent.onnx", "out.onnx", "no such file"),
        (".", "out.onnx", "it is a folder"),
        ("in.onnx", "absent/out.onnx", "its folder does not exist"),
        ("in.onnx", ".", "it is a folder"),
    ],
)
def test_the_command_reports_bad_paths(source, destination, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(instance_form(NORM), "in.onnx")
    assert main(["onnx", "convert", source, destination]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["", "budget", "onnx convert", "onnx inspect", "tensorrt build"]
)
def test_help_can_be_printed_in_any_encoding(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    printed = capsys.readouterr().out
    assert printed.startswith(f"usage: eachgrad {command}")
    assert printed.isascii()


def test_help_loads_no_onnx_library():
    code = (
        "import atexit, sys; from eachgrad.cli import main;"
        "atexit.register(lambda: print([m for m in sys.modules if m.startswith('onnx')]));"
        "main(['onnx', 'convert', '--help'])"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert all(target in printed for target in TARGETS)
    assert printed.endswith("[]\n")
