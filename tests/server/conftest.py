"""Fixtures for the server's tests."""

import pytest
from scripted import Api, wait_until


@pytest.fixture(scope="session")
def scripted_server():
    server = Api()
    yield server
    server.close()


@pytest.fixture
def api(scripted_server):
    """A running server whose engine says "Hello" unless told otherwise. No request may be left open afterwards."""
    scripted_server.reset()
    yield scripted_server
    wait_until(lambda: not scripted_server.engine.running and scripted_server.service.open == 0)
