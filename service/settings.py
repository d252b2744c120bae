"""The server's settings and their defaults. Free of heavy imports, so that `--help` is quick."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quantrt.options import BackendChoice

# Bodies that are arriving or waiting may together take this many times the largest one.
_BODIES_AT_ONCE = 8


@dataclass(frozen=True)
class ServerSettings:
    paths: Sequence[Path] = ()
    host: str = "127.0.0.1"
    port: int = 8000
    backend: BackendChoice = BackendChoice.AUTO
    threads: int | None = None
    engine_dir: Path | None = None
    allow_failed: bool = False
    versions: int = 1
    allow_load: bool = False
    workers: int | None = None
    max_batch: int | None = None
    max_queue: int = 32
    request_timeout: float = 30
    upload_timeout: float = 30
    stop_delay: float = 0
    drain_timeout: int = 20
    max_body_mib: int = 32
    max_megapixels: float = 64
    scaled_decode: bool = True
    api_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None
    access_log: bool = False
    deepstack_model: str | None = None
    grpc_port: int | None = None

    @property
    def max_pixels(self) -> int:
        return int(1e6 * self.max_megapixels)

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mib << 20

    @property
    def max_held_bytes(self) -> int:
        return _BODIES_AT_ONCE * self.max_body_bytes
