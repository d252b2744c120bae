"""`quantrt serve`. Each flag has an environment variable: `--max-queue` is QUANTRT_MAX_QUEUE."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from quantrt.errors import InputError
from quantrt.options import BackendChoice
from service.settings import ServerSettings


def _flag(name: str, text: str, **checks: Any) -> Any:
    return typer.Option(f"--{name}", help=text, envvar=f"QUANTRT_{name.upper().replace('-', '_')}", **checks)


def _seconds(name: str, text: str) -> Any:
    return _flag(name, text, min=0.01, max=86400, metavar="SECONDS")


Paths = Annotated[
    list[Path],
    typer.Argument(help="Bundles, or folders of them as NAME/ or NAME/VERSION/.", envvar="QUANTRT_MODELS"),
]
Host = Annotated[str, _flag("host", "Address to listen on (0.0.0.0: all interfaces).")]
Port = Annotated[int, _flag("port", "Port to listen on (0: any free port).", min=0, max=65535)]
Backend = Annotated[
    BackendChoice, _flag("backend", "auto uses TensorRT if there is an NVIDIA GPU, otherwise the CPU.")
]
Threads = Annotated[
    int | None, _flag("threads", "ONNX Runtime threads (default: one per core).", min=1, max=1024)
]
EngineDir = Annotated[
    Path | None, _flag("engine-dir", "Engine cache folder (default: in the user's cache folder).")
]
AllowFailed = Annotated[bool, _flag("allow-failed", "Serve bundles that failed their accuracy gate.")]
Versions = Annotated[int, _flag("versions", "Number of newest versions to serve per model (0: all).", min=0)]
AllowLoad = Annotated[bool, _flag("allow-load", "Let clients load and unload the models under the paths.")]
Workers = Annotated[
    int | None, _flag("workers", "Pre- and post-processing threads (default: one per core).", min=1, max=256)
]
MaxBatch = Annotated[
    int | None, _flag("max-batch", "Maximum batch size (default: the model's limit).", min=1)
]
MaxQueue = Annotated[
    int, _flag("max-queue", "Maximum queued requests per model. Further ones get 429.", min=1)
]
RequestTimeout = Annotated[
    float, _seconds("request-timeout", "Time limit from the end of the upload to the reply.")
]
UploadTimeout = Annotated[
    float, _seconds("upload-timeout", "Time limit for receiving the headers, and again for the body.")
]
StopDelay = Annotated[
    float,
    _flag(
        "stop-delay",
        "After SIGTERM, keep serving this long while reporting not ready.",
        min=0,
        max=3600,
        metavar="SECONDS",
    ),
]
DrainTimeout = Annotated[int, _flag("drain-timeout", "Seconds to wait for open requests at shutdown.", min=1)]
MaxBody = Annotated[
    int, _flag("max-body-mib", "Maximum size of a request body or camera frame.", min=1, max=2047)
]
MaxPixels = Annotated[float, _flag("max-megapixels", "Maximum image size.", min=0.01, max=170)]
ScaledDecode = Annotated[
    bool,
    typer.Option(
        help="Follow each spec's scaled_decode, or always decode JPEGs in full.",
        envvar="QUANTRT_SCALED_DECODE",
    ),
]
ApiKey = Annotated[
    str | None, _flag("api-key", "API key that clients must send. Prefer the environment variable.")
]
Origins = Annotated[list[str] | None, _flag("cors-origin", "Origin allowed by CORS, or *. May be repeated.")]
TlsCert = Annotated[Path | None, _flag("tls-cert", "Serve HTTPS with this PEM certificate chain.")]
TlsKey = Annotated[Path | None, _flag("tls-key", "Private key, if it is not in the certificate file.")]
AccessLog = Annotated[bool, _flag("access-log", "Log every request, as JSON on stderr.")]
DeepStackModel = Annotated[
    str | None, _flag("deepstack-model", "Model for /v1/vision/detection (default: the only detector).")
]
GrpcPort = Annotated[
    int | None,
    _flag("grpc-port", "Also serve KServe v2 over gRPC here (0: any free port).", min=0, max=65535),
]


def serve(
    paths: Paths,
    host: Host = ServerSettings.host,
    port: Port = ServerSettings.port,
    backend: Backend = ServerSettings.backend,
    threads: Threads = None,
    engine_dir: EngineDir = None,
    allow_failed: AllowFailed = False,
    versions: Versions = ServerSettings.versions,
    allow_load: AllowLoad = False,
    workers: Workers = None,
    max_batch: MaxBatch = None,
    max_queue: MaxQueue = ServerSettings.max_queue,
    request_timeout: RequestTimeout = ServerSettings.request_timeout,
    upload_timeout: UploadTimeout = ServerSettings.upload_timeout,
    stop_delay: StopDelay = ServerSettings.stop_delay,
    drain_timeout: DrainTimeout = ServerSettings.drain_timeout,
    max_body_mib: MaxBody = ServerSettings.max_body_mib,
    max_megapixels: MaxPixels = ServerSettings.max_megapixels,
    scaled_decode: ScaledDecode = True,
    api_key: ApiKey = None,
    cors_origins: Origins = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    access_log: AccessLog = False,
    deepstack_model: DeepStackModel = None,
    grpc_port: GrpcPort = None,
) -> None:
    """Serve bundles over HTTP: images in, boxes, masks or classes out."""
    flags: dict[str, Any] = dict(locals())
    flags.update(cors_origins=_origins(cors_origins or []), api_key=_key(api_key))
    from service.server import run

    run(ServerSettings(**flags))


def _origins(given: list[str]) -> list[str]:
    origins = [each.strip().rstrip("/").lower() for text in given for each in text.split(",") if each.strip()]
    for origin in origins:
        if origin != "*" and (origin.count("/") != 2 or "://" not in origin):
            raise InputError(f"'{origin}' is not an origin. Give --cors-origin as https://HOST[:PORT], or *.")
    return origins


def _key(given: str | None) -> str | None:
    """Strip the line break of a key read from a file. An empty key is an error, not a way to disable it."""
    if given is None and "QUANTRT_API_KEY" not in os.environ:
        return None
    key = (given or "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError("The API key is empty or is not plain ASCII. Make one with: openssl rand -hex 24")
    return key
