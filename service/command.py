"""`quantrt serve`. Each flag has an environment variable: `--max-queue` is QUANTRT_MAX_QUEUE."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from quantrt.errors import InputError
from quantrt.options import BackendChoice
from service.settings import Settings


def _flag(name: str, text: str, **checks: Any) -> Any:
    return typer.Option(f"--{name}", help=text, envvar=f"QUANTRT_{name.upper().replace('-', '_')}", **checks)


def _seconds(name: str, text: str) -> Any:
    return _flag(name, text, min=0.01, max=86400, metavar="SECONDS")


Paths = Annotated[
    list[Path],
    typer.Argument(help="Bundles, or folders of them as NAME/ or NAME/VERSION/.", envvar="QUANTRT_MODELS"),
]
Host = Annotated[str, _flag("host", "The address to listen on; 0.0.0.0 is all.")]
Port = Annotated[int, _flag("port", "0 picks a free port.", min=0, max=65535)]
Backend = Annotated[
    BackendChoice, _flag("backend", "auto is TensorRT beside an NVIDIA GPU, and else the CPU.")
]
Threads = Annotated[int | None, _flag("threads", "ONNX Runtime's threads; else one a core.", min=1, max=1024)]
EngineDir = Annotated[
    Path | None, _flag("engine-dir", "Where engines are kept; else the user's cache folder.")
]
AllowFailed = Annotated[bool, _flag("allow-failed", "Serve bundles that failed their accuracy gate.")]
Versions = Annotated[
    int, _flag("versions", "Serve this many of each model's newest versions; 0 is all.", min=0)
]
AllowLoad = Annotated[bool, _flag("allow-load", "Let clients load and unload the models under the paths.")]
Workers = Annotated[int | None, _flag("workers", "Threads for image work; else one a core.", min=1, max=256)]
MaxBatch = Annotated[int | None, _flag("max-batch", "The largest batch, below the model's own limit.", min=1)]
MaxQueue = Annotated[int, _flag("max-queue", "Requests that may wait for one model. More get 429.", min=1)]
RequestTimeout = Annotated[float, _seconds("request-timeout", "From a body's arrival to its reply.")]
UploadTimeout = Annotated[
    float, _seconds("upload-timeout", "For a request's headers, and again for its body.")
]
StopDelay = Annotated[
    float,
    _flag("stop-delay", "After SIGTERM, serve this long as not ready.", min=0, max=3600, metavar="SECONDS"),
]
DrainTimeout = Annotated[int, _flag("drain-timeout", "Seconds for open requests to end at a stop.", min=1)]
MaxBody = Annotated[int, _flag("max-body-mib", "The largest body or camera frame.", min=1, max=2047)]
MaxPixels = Annotated[float, _flag("max-megapixels", "The largest image.", min=0.01, max=170)]
ScaledDecode = Annotated[
    bool, typer.Option(help="Decode a large JPEG at 1/2, 1/4 or 1/8 size.", envvar="QUANTRT_SCALED_DECODE")
]
ApiKey = Annotated[str | None, _flag("api-key", "The key that clients must send. Prefer the variable.")]
Origins = Annotated[
    list[str] | None, _flag("cors-origin", "A site whose pages may call this server, or *. May be repeated.")
]
TlsCert = Annotated[Path | None, _flag("tls-cert", "Serve HTTPS with this PEM certificate chain.")]
TlsKey = Annotated[Path | None, _flag("tls-key", "Its private key, if that is in another file.")]
AccessLog = Annotated[bool, _flag("access-log", "Log every request, as JSON on stderr.")]


def serve(
    paths: Paths,
    host: Host = Settings.host,
    port: Port = Settings.port,
    backend: Backend = Settings.backend,
    threads: Threads = None,
    engine_dir: EngineDir = None,
    allow_failed: AllowFailed = False,
    versions: Versions = Settings.versions,
    allow_load: AllowLoad = False,
    workers: Workers = None,
    max_batch: MaxBatch = None,
    max_queue: MaxQueue = Settings.max_queue,
    request_timeout: RequestTimeout = Settings.request_timeout,
    upload_timeout: UploadTimeout = Settings.upload_timeout,
    stop_delay: StopDelay = Settings.stop_delay,
    drain_timeout: DrainTimeout = Settings.drain_timeout,
    max_body_mib: MaxBody = Settings.max_body_mib,
    max_megapixels: MaxPixels = Settings.max_megapixels,
    scaled_decode: ScaledDecode = True,
    api_key: ApiKey = None,
    cors_origins: Origins = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    access_log: AccessLog = False,
) -> None:
    """Serve bundles over HTTP: images in, boxes, masks or classes out."""
    flags: dict[str, Any] = dict(locals())
    flags.update(cors_origins=_origins(cors_origins or []), api_key=_key(api_key))
    from service.server import run

    run(Settings(**flags))


def _origins(given: list[str]) -> list[str]:
    origins = [each.strip().rstrip("/").lower() for text in given for each in text.split(",") if each.strip()]
    for origin in origins:
        if origin != "*" and (origin.count("/") != 2 or "://" not in origin):
            raise InputError(f"'{origin}' is no origin. Give --cors-origin as https://HOST[:PORT], or *.")
    return origins


def _key(given: str | None) -> str | None:
    """A key from a file ends in a line break. One that came out empty must not open the door."""
    if given is None and "QUANTRT_API_KEY" not in os.environ:
        return None
    key = (given or "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError("The API key is empty or is not plain ASCII. Make one with: openssl rand -hex 24")
    return key
