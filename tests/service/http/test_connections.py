"""The listening socket, and the uvicorn internals that `LimitedProtocol` relies on."""

import socket
from pathlib import Path

import pytest
import tomlkit
import uvicorn
from packaging.requirements import Requirement
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.http.connections import LimitedProtocol, listen


def test_uvicorn_is_capped_and_has_every_hook_that_is_overridden():
    project = tomlkit.parse((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (versions,) = [
        each.specifier for each in map(Requirement, project["dependencies"]) if each.name == "uvicorn"
    ]
    assert uvicorn.__version__ in versions
    assert any(bound.operator == "<" for bound in versions)
    hooks = {name for name, value in vars(LimitedProtocol).items() if callable(value) and name[0] != "_"}
    assert set() < hooks <= set(vars(HttpToolsProtocol))


def test_connections_send_small_replies_without_delay():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname(), 60):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="This machine has no IPv6.")
def test_the_ipv6_wildcard_takes_ipv4_clients_too():
    with listen("::", 0) as listener:
        assert not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
