"""`pumice cluster`: on the Ray cluster that RAY_ADDRESS names, or else on a private one with this machine's GPUs."""

import logging
import os
import secrets
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

from pumice.cli.main import start_log
from pumice.cli.serve import on_stop_signal
from pumice.errors import PumiceError
from pumice.server.listener import listen
from pumice.server.settings import Settings

OBJECT_STORE_BYTES = 256 << 20  # it holds only request bodies; Ray's default is 30% of the memory
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # the engine would inherit Ray's 15
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every platform, this keeps Ray on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}


def run_cluster(settings: Settings) -> None:
    if not find_spec("ray"):
        raise PumiceError('this needs Ray: run pip install ".[cluster]" in the clone of pumice')
    address = os.environ.get("RAY_ADDRESS") or "local"
    private = address == "local"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a late call would start another Ray, with its own defaults
    os.environ.update(PRIVATE if private else {})  # Ray reads these when it is imported
    on_stop_signal(lambda: sys.exit(0))
    with listen(settings) as listener:
        import ray
        import ray.serve

        from pumice.server.cluster.front import APPLICATION, ROUTER, Front
        from pumice.server.http import serve

        import_module(ROUTER.rpartition(".")[0])  # which takes over the log
        start_log(settings.log_level, settings.log_file)
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)

        try:
            start_private_ray(settings.replicas) if private else join(address)
            gpus = int(ray.cluster_resources().get("GPU", 0))
            if gpus < max(settings.replicas, 1):
                raise PumiceError(f"the Ray cluster has only {gpus} GPUs; give each `ray start` its --num-gpus")
            ray.serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
            settings = replace(with_absolute_paths(settings), replicas=settings.replicas or gpus)
            try:
                serve(Front(settings), settings, listener, on_stop_signal)
            finally:
                if not private:  # the cluster stays, and its GPUs are free again
                    ray.serve.delete(APPLICATION)
        finally:
            ray.shutdown()


def with_absolute_paths(settings: Settings) -> Settings:
    """A replica has another working directory."""
    model, draft = (path and os.path.abspath(path) for path in (settings.model, settings.draft_model))
    return replace(
        settings, model=model, draft_model=draft, rule_files=tuple(map(os.path.abspath, settings.rule_files))
    )


def join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise PumiceError(f"cannot join the Ray cluster at {address}: {error}") from None


def start_private_ray(replicas: int) -> None:
    import ray

    from pumice.server.cluster.replica import local_devices

    # Even with the dashboard and usage statistics off, that process would query cloud providers' metadata addresses.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_gpus=replicas or len(local_devices()),
            num_cpus=1,  # Ray would start an idle worker for each
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
