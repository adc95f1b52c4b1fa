import sys

import pytest

collect_ignore = ["data"]

_NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request")
_watchers = []


def _watch(event, arguments):
    if _watchers and event in _NETWORK_EVENTS:
        _watchers[-1].append((event, arguments))
        raise OSError("The export tests make no network call.")


sys.addaudithook(_watch)


@pytest.fixture(autouse=True)
def offline():
    """Fail on a network call from Python, even one whose error a library swallows."""
    _watchers.append([])
    yield
    assert _watchers.pop() == []
    assert sys.modules["openvino.tools.ovc"] is None
