import sys

import pytest

collect_ignore = ["data"]

# An audit hook would see the same calls, but cannot be removed, and slows every `id()` after it.
_NETWORK_CALLS = (
    "_socket.getaddrinfo",
    "socket.socket.connect",
    "socket.socket.connect_ex",
    "socket.socket.sendto",
    "urllib.request.OpenerDirector.open",
)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Fail on a network call from Python, even one whose error a library swallows."""
    calls = []

    def refuse(*arguments, **_):
        calls.append(arguments)
        raise OSError("The export tests make no network call.")

    for name in _NETWORK_CALLS:
        monkeypatch.setattr(name, refuse)
    yield
    assert calls == []
    assert sys.modules["openvino.tools.ovc"] is None
