"""A test that takes ``mesh`` runs on every rank of a group of 2 processes, and of one of 3."""

import inspect

import pytest

from tests.ranks import Group


@pytest.fixture(scope="session")
def groups():
    started = {size: Group(size) for size in (1, 2, 3, 4)}  # each starts at its first job
    yield started
    for group in started.values():
        group.close()


def pytest_generate_tests(metafunc):
    if "group" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("ranks")
        sizes = marker.args if marker else (2, 3)
        metafunc.parametrize("group", sizes, ids="{} ranks".format, indirect=True)


@pytest.fixture
def group(request, groups):
    return groups[request.param]


@pytest.fixture
def mesh(group):
    return group


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "mesh" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    arguments.pop("mesh").run(pyfuncitem.obj, **arguments)
    return True
