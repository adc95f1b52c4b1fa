"""Reading ONNX files with suspicion, and writing them whole or not at all."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from eachgrad.errors import EachgradError, InvalidArgument
from eachgrad.files import copy_permissions, replacing

StrPath = str | os.PathLike[str]

# A protobuf message holds 2 GiB; this leaves room for the graph.
_LARGEST_INLINE_WEIGHTS = 1536 * 2**20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def summary(error: BaseException) -> str:
    """The start of a library's message, on one line."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split()) or type(error).__name__
    return text[:600].rstrip(".")


def load(path: Path) -> tuple[ir.Model, set[Path]]:
    """Return the model, and the files that hold its external data, which is read on demand."""
    proto = _parse(path)
    files = [(tensor, _data_file(tensor, path)) for tensor in _external_tensors(proto)]
    data_files = {file for _, file in files}
    # The library follows no link out of the folder that it is given, so name the files themselves.
    folder = Path(os.path.commonpath([path.parent.resolve(), *data_files]))
    for tensor, file in files:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(file.relative_to(folder))
    if proto.graph.sparse_initializer:
        raise InvalidArgument(f"{path} has sparse initializers. Store them as dense tensors.")
    try:
        model = ir.from_proto(proto)
    except Exception as error:
        raise InvalidArgument(f"{path} is damaged: {summary(error)}. Export it again.") from error
    model.meta["folder"] = folder
    locate_external_data(model)
    return model, data_files


def locate_external_data(model: ir.Model) -> None:
    """Tell external tensors their folder, which they forget in a protobuf."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        ir.external_data.set_base_dir(graph, model.meta.get("folder", ""))


def _parse(path: Path) -> onnx.ModelProto:
    if path.is_dir():
        found = sorted(str(file) for depth in ("", "*/") for file in path.glob(f"{depth}*.onnx"))
        remedy = f"Give a model in it: {', '.join(found[:8])}" if found else "Give an ONNX file"
        raise InvalidArgument(f"Cannot read {path}: it is a folder. {remedy}.")
    if not path.is_file():
        reason = "it is a link to a missing file" if path.is_symlink() else "there is no such file"
        raise InvalidArgument(f"Cannot read {path}: {reason}. Give an ONNX file.")
    _refuse_pointer(path, str(path))
    problem = (
        f"{path} is not an ONNX model, or is truncated. "
        "Check that it was copied in full, or export it again."
    )
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError:
        raise
    except Exception as error:
        raise InvalidArgument(problem) from error
    # A file cut between two fields parses. The operator sets are written after the graph.
    if not (proto.ir_version and proto.graph.output and proto.opset_import):
        raise InvalidArgument(problem)
    return proto


def _external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Search the whole message: tensors also sit in attributes, sub-graphs and functions."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, content in message.ListFields():
            if field.message_type is not None:
                for child in [content] if hasattr(content, "ListFields") else content:
                    yield from _external_tensors(child)


def _refuse_pointer(file: Path, subject: str) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InvalidArgument(
                f"{subject} is a Git LFS pointer, not the file itself. Fetch that with "
                "'git lfs pull', or download it again."
            )


def _may_hold_data(file: Path, link: Path, model: Path) -> bool:
    """A model that names any file could have it copied into a result that is then passed on.

    ``link`` leads to ``file``. Hugging Face's cache links a model and its data into one store,
    ``blobs``, whose entries may lead on to the ``blobs`` two folders up.
    """
    homes = [model.parent.resolve(), model.resolve().parent]
    if model.is_symlink() and link.is_symlink():
        store, other = ((one.parent / one.readlink()).parent.resolve() for one in (model, link))
        if store == other and store.name == "blobs":
            homes += [store, store.parent.parent / "blobs"]
    return any(map(file.is_relative_to, homes))


def _data_file(tensor: onnx.TensorProto, path: Path) -> Path:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, folder = str(entries.get("location", "")), path.parent.resolve()
    place = f"{path} keeps {tensor.name!r} in {location!r}"
    try:
        file = (folder / location).resolve()
        end = int(entries.get("offset", 0)) + int(entries.get("length", 0))
    except ValueError as error:
        raise InvalidArgument(f"{place}, by a damaged reference. Export it again.") from error
    is_inside = Path(os.path.normpath(folder / location)).is_relative_to(folder)
    if Path(location).is_absolute() or not (
        is_inside and _may_hold_data(file, folder / location, path)
    ):
        raise InvalidArgument(
            f"{place}, which leads outside the model's folder, so it is not read. "
            "Keep the data, not a link to it, beside the model, under a relative name."
        )
    if not file.is_file():
        raise InvalidArgument(f"{place}, which is missing. Copy it into the model's folder.")
    _refuse_pointer(file, f"{place}, which")
    if file.stat().st_size < end:
        raise InvalidArgument(f"{place}, which is truncated. Copy it again.")
    return file


def data_files_of(path: Path) -> set[Path]:
    """The files that hold a model's external data; none if there is no sound model at ``path``."""
    try:
        return {_data_file(tensor, path) for tensor in _external_tensors(_parse(path))}
    except (InvalidArgument, OSError):
        return set()


def refuse_to_overwrite(destination: Path, source: Path, needed: Iterable[Path]) -> None:
    if destination.exists() and any(map(destination.samefile, needed)):
        raise InvalidArgument(
            f"Writing {destination} would overwrite the graph or the weights of {source}. "
            "Give it another name."
        )


@contextmanager
def writing(
    model: ir.Model,
    path: Path,
    notes: list[str],
    *,
    external_data: bool | None,
    check_types: bool = True,
) -> Iterator[Path]:
    """Yield a checked draft of the model, which takes the place of ``path`` after the block.

    External data gets a name that is not in use, so the one rename of the model switches both
    files. The replaced model's data stays, with a note: a copy of that model, under any name and in
    any folder, may refer to it.
    """
    size = sum(
        value.const_value.nbytes
        for graph in model.graphs()
        for value in graph.initializers.values()
        if value.const_value is not None
    )
    if size > _LARGEST_INLINE_WEIGHTS and external_data is False:
        raise InvalidArgument(
            f"Cannot write {path} as one file: its weights take {size / 2**30:.1f} GiB. "
            "Allow external data."
        )
    with ExitStack() as undo, replacing(path) as draft:
        obsolete = _own_data_files(path)
        data = draft.with_name(_unused_data_name(path))
        try:
            _save(model, draft, data if external_data or size > _LARGEST_INLINE_WEIGHTS else None)
            onnx.checker.check_model(draft, full_check=check_types)
        except OSError:
            raise
        except Exception as error:
            raise EachgradError(
                f"{path} was not written, because it would not be valid ONNX: {summary(error)}. "
                "If the opset was lowered, choose a higher one; otherwise repair the source."
            ) from error
        yield draft
        if data.exists() and data.stat().st_size:
            with replacing(path.with_name(data.name)) as data_draft:
                data.replace(data_draft)
            undo.push(partial(_remove_after_failure, path.with_name(data.name)))
            copy_permissions(path, path.with_name(data.name))
    notes += [
        f"{file} held the replaced model's weights. Delete it, unless a copy of that model uses it."
        for file in sorted(obsolete)
    ]


def _remove_after_failure(data: Path, kind: type[BaseException] | None, *_: object) -> None:
    # An interrupt may come after the model's rename, and then the data is needed.
    if kind is not None and issubclass(kind, OSError):
        data.unlink()


def _save(model: ir.Model, path: Path, data: Path | None) -> None:
    # Only initializers are written out again, so no attribute may point into the source's data.
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                (loaded,) = ir.external_data.convert_tensors_from_external([attribute.value])
                node.attributes[name] = ir.AttrTensor(name, loaded)
    if data is None:
        ir.save(ir.external_data.load_to_model(model), path, format="protobuf")
    else:
        ir.save(model, path, format="protobuf", external_data=data.name)


def _unused_data_name(path: Path) -> str:
    numbered = (f"{path.name}.{number}.data" for number in itertools.count(1))
    names = itertools.chain([f"{path.name}.data"], numbered)
    return next(name for name in names if not os.path.lexists(path.with_name(name)))


def _own_data_files(path: Path) -> set[Path]:
    """The data files that the model at ``path`` refers to, and that are named after it."""
    own_name = re.compile(rf"{re.escape(path.name)}(\.\d+)?\.data")
    if any(own_name.fullmatch(file.name) for file in path.parent.iterdir()):
        return {file for file in data_files_of(path) if own_name.fullmatch(file.name)}
    return set()
