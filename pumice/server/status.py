"""The routes that say how the server is doing. They show counts and kernels, never a request's text."""

import asyncio
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import ConfigDict

from pumice.engine.protocol import SlotStats
from pumice.errors import PumiceError
from pumice.server.app import ready_service
from pumice.server.body import Fields
from pumice.server.errors import JSON, ApiError, json_response
from pumice.server.launch import Launch
from pumice.server.metrics import Metrics
from pumice.server.page import PAGE_FILES, page_file
from pumice.server.transport import read_body


class Question(Fields):
    model_config = ConfigDict(extra="allow")  # the heuristics check its fields


def add_status_routes(app: FastAPI, launch: Launch, metrics: Metrics) -> None:
    settings, client = launch.settings, launch.client

    async def health(request: Request) -> Response:
        ready_service(request)
        return json_response({"status": "ok"})

    async def slots(request: Request) -> Response:
        ready_service(request)
        busy = {slot.slot: slot for slot in client.stats.slots}
        common = {"n_ctx": client.info.context, "speculative": settings.max_draft > 0}
        return json_response([{"id": id, **common, **slot_state(busy.get(id))} for id in range(client.info.slots)])

    async def prometheus(request: Request) -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(request: Request) -> Response:
        if client.ready and request.app.state.service:
            return json_response({"info": client.info, "stats": client.stats})
        return json_response({"loading": str(launch.progress)})

    async def ask_engine(request: Request, question: Callable[[Any], Any]) -> Any:
        ready_service(request)
        try:
            return await client.call(question)
        except PumiceError as error:
            raise ApiError(503, str(error)) from None

    async def kernels(request: Request) -> Response:
        state = await ask_engine(request, attrgetter("dispatcher.facts", "dispatcher.overrides", "ops"))
        return json_response(await asyncio.to_thread(lambda: reports().kernels_report(*state)))

    async def select(request: Request) -> Response:
        raw = await read_body(request)
        question = (await asyncio.to_thread(Question.from_json, raw)).model_extra
        state = await ask_engine(request, attrgetter("dispatcher.facts", "dispatcher.overrides"))
        return json_response(await asyncio.to_thread(lambda: reports().select_report(*state, question)))

    async def kernel_times(request: Request) -> Response:
        return json_response(await ask_engine(request, methodcaller("kernel_times")))

    routes = {"/health": health, "/v1/health": health, "/kernels": kernels, "/kernels/times": kernel_times}
    routes |= {"/slots": slots} if settings.slots_endpoint else {}
    routes |= {"/metrics": prometheus} if settings.metrics_endpoint else {}
    routes |= {"/status": status, **dict.fromkeys(PAGE_FILES, page_file)} if settings.page else {}
    for path, endpoint in routes.items():
        app.add_route(path, endpoint)
    app.add_route("/kernels/select", select, ["POST"])


def slot_state(slot: SlotStats | None) -> JSON:
    if slot is None:
        return {"is_processing": False}
    return {
        "is_processing": True,
        "id_task": slot.request_id,
        "state": slot.state,
        "n_prompt_tokens": slot.prompt_tokens,
        "n_prompt_tokens_cache": slot.cached_tokens,
        "n_past": slot.computed_tokens,
        "next_token": [{"has_next_token": True, "n_decoded": slot.generated_tokens}],
    }


def reports() -> Any:
    from pumice.heuristics import report

    return report
