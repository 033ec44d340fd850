"""JSON replies, and the one shape that every error takes."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json
from starlette.responses import Response

from twinlens.wire.errors import Code, ServiceError, Status

RETRY_SOON = {"Retry-After": "1"}


class Shape(BaseModel):
    """A JSON object. Its fields' docstrings go into the OpenAPI description."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Refusal(ServiceError):
    """An error for which HTTP has a more exact status than its code's own."""

    def __init__(self, http: int, code: Code, message: str, headers: Mapping[str, str] = {}) -> None:
        super().__init__(code, message)
        self._http, self.headers = http, headers

    @property
    def status(self) -> Status:
        return super().status._replace(http=self._http)


class Error(Shape):
    message: str
    """One line that names the cause."""
    type: Literal["invalid_request_error", "server_error"]
    param: None = None
    code: Code


class ErrorReply(Shape):
    error: Error
    message: str
    """The same message, where Cohere's clients look for it."""


def json_reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


def error_reply(error: ServiceError) -> Response:
    status = error.status.http
    headers = dict(error.headers) if isinstance(error, Refusal) else {}
    if error.retryable:
        headers |= RETRY_SOON
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    detail = Error(
        message=error.message,
        type="invalid_request_error" if status < 500 else "server_error",
        code=error.code,
    )
    return json_reply(ErrorReply(error=detail, message=error.message), status, headers)
