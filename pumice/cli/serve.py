"""`pumice serve`. The order of its lines is the order of start-up: the engine's process is the long pole."""

import gc
import signal
import sys
from collections.abc import Callable

from pumice.engine.process import STOP_SIGNALS, EngineProcess
from pumice.errors import PumiceError
from pumice.server.listener import listen
from pumice.server.settings import Settings


def on_stop_signal(action: Callable[[], object]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: action())


def run_serve(settings: Settings) -> None:
    if settings.replicas:
        raise PumiceError("--replicas is for `pumice cluster`")
    gc.disable()  # until the site is ready: imports and the vocabulary make many objects and few cycles
    on_stop_signal(lambda: sys.exit(0))
    with listen(settings) as listener:
        process = EngineProcess()
        try:
            from pumice.server.launch import Launch

            launch = Launch(settings, process)

            from pumice.server.http import serve
            from pumice.server.site import Site

            serve(Site(launch), settings, listener, on_stop_signal)
        finally:
            process.kill()
