"""Refused and failed requests, and how each dialect spells them."""

from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from pumice.errors import PumiceError

JSON = dict[str, Any]

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
ANTHROPIC_ERROR_TYPES = ERROR_TYPES | {413: "request_too_large", 500: "api_error", 501: "api_error", 503: "api_error"}
# Paths that OpenAI's clients use without the /v1.
OPENAI_PATHS = ("/chat/completions", "/responses", "/models", "/embeddings")


class ApiError(PumiceError):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the request field at fault

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt, (type(self), str(self)), vars(self)

    @property
    def type(self) -> str:
        return ERROR_TYPES.get(self.status, "invalid_request_error")

    def as_openai(self) -> JSON:
        return {"error": {"message": str(self), "type": self.type, "param": self.param, "code": None}}

    def as_native(self) -> JSON:
        return {"error": self.as_openai()["error"] | {"code": self.status}}

    def as_anthropic(self) -> JSON:
        kind = ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


def rebuilt(kind: type[ApiError], message: str) -> ApiError:
    """For pickle, which would call the constructor with the message alone."""
    return kind.__new__(kind, message)


class FieldError(ApiError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(400, f"{field}: {problem}", field)


class ContextOverflowError(ApiError):
    """Clients shorten their history when they see this error, and they know it by its phrases: keep those."""

    def __init__(self, prompt_tokens: int, context: int) -> None:
        super().__init__(
            400,
            f"request ({prompt_tokens} tokens) exceeds the available context size ({context} tokens): "
            "shorten it, or raise the context length with -c",
        )
        self.prompt_tokens, self.context = prompt_tokens, context
        self.sizes = {"n_prompt_tokens": prompt_tokens, "n_ctx": context}

    def as_openai(self) -> JSON:
        names = {"type": "exceed_context_size_error", "code": "context_length_exceeded"}
        return {"error": super().as_openai()["error"] | names | self.sizes}

    def as_anthropic(self) -> JSON:
        body = super().as_anthropic()
        message = f"prompt is too long: {self.prompt_tokens} tokens > {self.context - 1} maximum; {self}"
        return body | {"error": body["error"] | {"message": message} | self.sizes}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A long list is best given as a generator: other threads can run between its items."""
    return Response(to_json(body, inf_nan_mode="null"), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    """The error in the shape that this path's clients expect."""
    if "/v1/messages" in path:
        body = error.as_anthropic()
    elif "/v1/" in path or path.endswith(OPENAI_PATHS):
        body = error.as_openai()
    else:
        body = error.as_native()
    return json_response(body, error.status, {"Retry-After": "1"} if error.status in (429, 503) else None)
