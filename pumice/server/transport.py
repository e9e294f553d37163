"""Carries a reply over HTTP, whole or as server-sent events, and cancels it when the client goes away."""

import asyncio
import time

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pumice.server.dialects.reply import Reply
from pumice.server.errors import ApiError, json_response
from pumice.server.generation import Generation
from pumice.server.limits import MAX_BODY_BYTES, MAX_UNREAD
from pumice.server.service import Service

KEEP_ALIVE_SECONDS = 15.0
HEAVY_REPLY = 2000  # tokens and alternatives, past which a reply is written in a thread
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


async def read_body(request: Request) -> bytes:
    check_body_size(int(request.headers.get("content-length", 0)))
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            check_body_size(size := size + len(chunk))
    except ClientDisconnect:
        raise ApiError(499, "the client went away") from None
    return b"".join(chunks)


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")


class GeneratedResponse(Response):
    """Written straight to ASGI: a token costs one wake-up, one small serialisation and one write."""

    def __init__(self, service: Service, reply: Reply) -> None:
        self._service, self._reply, self._stream = service, reply, reply.job.stream
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.check_queue()
        with self._service.start(self._reply.job, MAX_UNREAD if self._stream else None) as generation:
            watcher = asyncio.create_task(cancel_on_disconnect(receive, generation))
            try:
                if self._stream:
                    await self._send_events(generation, send)
                else:
                    await (await self._whole(generation))(scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self, generation: Generation) -> Response:
        events = await generation.result()
        size = sum(len(event.logprobs) + len(event.prompt_logprobs or ()) for event in events)
        if size * (1 + (self._reply.job.choices[0].logprobs or 0)) <= HEAVY_REPLY:
            return json_response(self._reply.whole(events))
        return await self._service.in_thread(lambda: json_response(self._reply.whole(events)), self._service.workers)

    async def _send_events(self, generation: Generation, send: Send) -> None:
        reply, loop = self._reply, asyncio.get_running_loop()
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        last_write = time.monotonic()
        timer: asyncio.TimerHandle

        def watch_silence() -> None:
            """One timer for the whole stream, moved only when it fires."""
            nonlocal timer
            left = last_write + KEEP_ALIVE_SECONDS - time.monotonic()
            if left <= 0:
                generation.wake()
            timer = loop.call_later(left + 0.01 if left > 0 else KEEP_ALIVE_SECONDS, watch_silence)

        timer = loop.call_later(KEEP_ALIVE_SECONDS, watch_silence)
        data = reply.opening()
        try:
            while not generation.done:
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                    last_write = time.monotonic()
                data = b"".join(map(reply.chunk, await generation.next_events()))
                if not data and time.monotonic() - last_write >= KEEP_ALIVE_SECONDS:
                    data = b": keep-alive\n\n"
            data += reply.closing()
        except ApiError as error:
            data = reply.failure(error)
        finally:
            timer.cancel()
        await send({"type": "http.response.body", "body": data})


async def cancel_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.cancel()
