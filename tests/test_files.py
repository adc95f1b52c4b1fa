"""Replacing a file whole, or not at all."""

import errno
import os
import stat
import tempfile
import time

import pytest

from eachgrad import InvalidArgument
from eachgrad.files import replacing


def write(path, text):
    with replacing(path) as draft:
        draft.write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o444])
def test_permissions_are_kept(mode, tmp_path):
    path = tmp_path / "file"
    path.touch()
    path.chmod(mode)
    write(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    write(path, "new")
    assert list(tmp_path.iterdir()) == [path]


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InvalidArgument, match="a device or a pipe"):
        write(tmp_path / "pipe", "new")
    assert (tmp_path / "pipe").is_fifo()


def test_a_folder_that_cannot_be_written_is_explained(tmp_path, monkeypatch):
    def refuse(*arguments, **options):  # Permissions would not stop root.
        raise OSError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    with pytest.raises(PermissionError, match=r"result\.pt: Permission denied\. Choose a folder"):
        write(tmp_path / "result.pt", "new")


def test_a_draft_that_is_being_written_is_left_alone(tmp_path):
    with replacing(tmp_path / "file") as draft:
        draft.write_text("slow")
        write(tmp_path / "file", "quick")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "slow")]


@pytest.mark.parametrize(("hours", "stays"), [(0, True), (2, False)])
def test_another_machines_draft_goes_only_once_it_is_old(tmp_path, hours, stays):
    draft = tmp_path / ".eachgrad-draft-elsewhere" / "contents" / "file"
    draft.parent.mkdir(parents=True)
    draft.touch()
    for path in (draft, draft.parent):
        os.utime(path, (time.time() - 3600 * hours,) * 2)
    write(tmp_path / "file", "new")
    assert draft.exists() == stays
