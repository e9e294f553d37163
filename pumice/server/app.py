"""The HTTP application: which path speaks which dialect."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Lifespan

from pumice.errors import PumiceError
from pumice.server.body import Fields
from pumice.server.bulk import Bulk, is_bulky
from pumice.server.dialects import lookups
from pumice.server.dialects.anthropic import MessagesBody, MessagesReply, count_tokens
from pumice.server.dialects.chat import ChatBody, ChatReply
from pumice.server.dialects.completions import CompletionBody, CompletionReply
from pumice.server.dialects.conversation import ConversationFields
from pumice.server.dialects.native import InfillBody, NativeBody, NativeReply
from pumice.server.dialects.reply import Reply
from pumice.server.dialects.responses import ResponsesBody, ResponsesReply
from pumice.server.errors import JSON, ApiError, error_response, json_response
from pumice.server.fields import GenerationFields
from pumice.server.service import Service
from pumice.server.transport import GeneratedResponse, read_body

Body = TypeVar("Body", bound=Fields)
Answer = Callable[[Body, Service], Reply | JSON]

HEAVY_BODY_BYTES = 4096  # about a millisecond of templating and tokenizing
SCHEMAS = "#/components/schemas/"
NOT_SERVED = ("/v1/embeddings", "/embeddings", "/embedding", "/v1/rerank", "/v1/reranking", "/rerank", "/reranking")


class App(FastAPI):
    def __init__(self, lifespan: Lifespan[Any] | None) -> None:
        # FastAPI's own pages load scripts from other hosts.
        super().__init__(title="pumice", lifespan=lifespan, docs_url=None, redoc_url=None)
        self.state.service = None
        self._bodies: list[type[Fields]] = []
        self._bulk: Bulk | None = None

    def accept(self, body_type: type[Body], answer: Answer[Body], *paths: str) -> None:
        """Adds a POST endpoint. FastAPI is not given the body: it would insist on a content type."""

        async def endpoint(request: Request) -> Response:
            service = ready_service(request)
            service.check_queue()
            raw = await read_body(request)
            if is_bulky(raw):
                result = await self._bulk_for(service).run(partial(read_and_answer, body_type, answer, raw), len(raw))
            elif len(raw) > HEAVY_BODY_BYTES:
                result = await service.in_thread(
                    partial(read_and_answer, body_type, answer, raw, service), service.workers
                )
            else:
                work = partial(answered, answer, body := body_type.from_json(raw), service)
                if isinstance(body, GenerationFields) and (body.builds_grammar or service.defaults.builds_grammar):
                    result = await service.in_thread(work, service.workers)
                else:  # a chat waits for its template, which runs in a process of its own
                    result = await service.in_thread(work) if isinstance(body, ConversationFields) else work()
            return GeneratedResponse(service, result) if isinstance(result, Reply) else result

        self._bodies.append(body_type)
        body_type.model_rebuild()  # now, and not during the first request
        content = {"application/json": {"schema": {"$ref": SCHEMAS + body_type.__name__}}}
        for path in paths:
            self.add_api_route(
                path,
                endpoint,
                methods=["POST"],
                name=path,
                include_in_schema=path == paths[0],
                openapi_extra={"requestBody": {"required": True, "content": content}},
            )

    def _bulk_for(self, service: Service) -> Bulk:
        if self._bulk is None or self._bulk.service is not service:
            self._bulk = Bulk(service)
        return self._bulk

    def openapi(self) -> JSON:
        document = super().openapi()
        _, schemas = models_json_schema(
            [(body, "validation") for body in self._bodies], ref_template=SCHEMAS + "{model}"
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document


def answered(answer: Answer[Body], body: Body, service: Service) -> Reply | Response:
    result = answer(body, service)
    return result if isinstance(result, Reply) else json_response(result)


def read_and_answer(body_type: type[Body], answer: Answer[Body], raw: bytes, service: Service) -> Reply | Response:
    return answered(answer, body_type.from_json(raw), service)


def create_app(lifespan: Lifespan[Any] | None = None) -> FastAPI:
    """Its routes answer 503 until `app.state.service` is a Service whose engine is ready."""
    app = App(lifespan)
    app.accept(ChatBody, ChatReply, "/v1/chat/completions", "/chat/completions")
    app.accept(CompletionBody, CompletionReply, "/v1/completions")
    app.accept(NativeBody, NativeReply, "/completion", "/completions")
    app.accept(ResponsesBody, ResponsesReply, "/v1/responses", "/responses")
    app.accept(MessagesBody, MessagesReply, "/v1/messages")
    app.accept(MessagesBody, count_tokens, "/v1/messages/count_tokens")
    app.accept(InfillBody, NativeReply, "/infill")
    app.accept(lookups.TokenizeBody, lookups.tokenize, "/tokenize")
    app.accept(lookups.DetokenizeBody, lookups.detokenize, "/detokenize")
    app.accept(ChatBody, lookups.apply_template, "/apply-template")
    app.add_api_route("/v1/models", models)
    app.add_api_route("/models", models, include_in_schema=False)
    app.add_api_route("/v1/models/{name:path}", model)
    app.add_api_route("/props", props)
    for path in NOT_SERVED:
        app.add_route(path, not_served, ["POST"], include_in_schema=False)
    for kind in (PumiceError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def ready_service(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None or not service.client.ready:
        raise ApiError(503, "Loading model")
    return service


async def models(request: Request) -> Response:
    return json_response(lookups.models(ready_service(request)))


async def model(request: Request, name: str) -> Response:
    service = ready_service(request)
    if name not in (service.options.name, *service.options.aliases):
        raise ApiError(404, f"no such model; this server has {service.options.name}")
    return json_response(lookups.model_card(service))


async def props(request: Request) -> Response:
    paths = {getattr(route, "path", None) for route in request.app.routes}
    endpoints = {f"endpoint_{name}": f"/{name}" in paths for name in ("slots", "metrics")}
    return json_response(lookups.props(ready_service(request)) | endpoints)


async def not_served(request: Request) -> Response:
    raise ApiError(501, "this server only generates text: embeddings and reranking are not supported")


async def refuse(request: Request, cause: Exception) -> Response:
    if isinstance(cause, ApiError):
        error = cause
    elif isinstance(cause, PumiceError):
        error = ApiError(400, str(cause))
    elif isinstance(cause, HTTPException):
        error = ApiError(cause.status_code, f"{cause.detail}: {request.method} {request.scope['path']:.200}")
    else:
        error = ApiError(500, "internal error; the server's log has the details")
    response = error_response(error, request.scope["path"])
    if isinstance(cause, HTTPException):
        response.headers.update(cause.headers or {})
    return response
