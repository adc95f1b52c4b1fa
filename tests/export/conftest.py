import logging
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


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """pytest listens to loggers that do not propagate, and a listener makes torch trace slowly."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
