"""What the server says when it is ready."""

import ipaddress
import shlex
import socket

from quantrt.console import say, warn
from service.context import Context
from service.listener import url_of
from service.served import ServedModel


def announce(context: Context, listener: socket.socket) -> None:
    settings, repository = context.settings, context.repository
    url, (host, port) = url_of(listener, settings), listener.getsockname()[:2]
    key = ' -H "X-API-Key: $QUANTRT_API_KEY"' if settings.api_key else ""
    for served in repository:
        route = served.describe(is_default=served is repository.find(served.name))["route"]
        usage = (
            f"curl{key} --data-binary @picture.jpg {shlex.quote(url + route)}"
            if route
            else "It has no decoder, so it takes tensors on /v2 and no images."
        )
        say(f"{_introduce(served)}\n  {usage}")
    if any(served.model.backend.name == "onnxruntime" for served in repository):
        say("Running on the CPU, not on TensorRT: these latencies say nothing about a GPU.")
    if not ipaddress.ip_address(host).is_loopback and not settings.api_key:
        warn(f"Anyone who can reach port {port} of {host} can use this server. Set QUANTRT_API_KEY.")
    say(f"Listening on {url} (try it there; API at /docs; Ctrl-C stops)")


def _introduce(served: ServedModel) -> str:
    model = served.model
    title = f"{served.name} (version {served.version})" if served.version else served.name
    facts = f"{model.task or 'plain tensors'}, {model.bundle.manifest.precision}"
    return f"{title}: {facts}, {model.backend.description}"
