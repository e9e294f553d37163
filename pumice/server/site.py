"""One engine with all its routes."""

import gc
import logging
from collections.abc import Callable

from pumice.server.app import create_app
from pumice.server.launch import Launch
from pumice.server.metrics import Metrics
from pumice.server.service import Service
from pumice.server.status import add_status_routes

log = logging.getLogger(__name__)


class Site:
    def __init__(self, launch: Launch) -> None:
        self._launch, self.metrics = launch, Metrics(launch.client)
        self.app = create_app()
        add_status_routes(self.app, launch, self.metrics)

    async def run(self, on_ready: Callable[[], object]) -> None:
        def publish(service: Service) -> None:
            service.on_finished.append(self.metrics.observe)
            self.app.state.service = service
            gc.freeze()  # a full collection over the modules and the vocabulary would stall every stream
            gc.enable()
            info = service.client.info
            log.info("%s on %s: %d slots, %d tokens", info.model_name, info.device_name, info.slots, info.pool_tokens)
            on_ready()

        await self._launch.run(publish)
