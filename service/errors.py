"""Why a request was not served. Each protocol maps these causes to its own status codes."""

from enum import Enum


class Cause(Enum):
    """Each value is a label in the metrics, so keep them few."""

    BAD_REQUEST = "bad_request"
    BAD_IMAGE = "bad_picture"
    BAD_PICTURE = BAD_IMAGE  # The released name.
    BAD_PARAMETER = "bad_parameter"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    SLOW_UPLOAD = "slow_upload"
    TOO_LARGE = "too_large"
    QUEUE_FULL = "queue_full"
    CLIENT_GONE = "client_gone"
    UNAVAILABLE = "unavailable"
    DEADLINE = "deadline"
    BACKEND = "backend"
    INTERNAL = "internal"


class RequestError(Exception):
    """A request that cannot be served. The message goes to the client."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause
