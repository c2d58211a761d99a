"""Runs tests under the twin: pytest -p twin.plugin --in-flight 10 TESTS"""

import pytest

import twin


def pytest_addoption(parser):
    parser.addoption("--in-flight", type=int, default=10, help="Command buffers in flight.")


def pytest_load_initial_conftests(early_config):
    twin.start(in_flight=early_config.known_args_namespace.in_flight)


@pytest.fixture
def mac(request):
    """`twin.configure`, for one test."""
    in_flight = request.config.getoption("in_flight")
    yield lambda **choices: twin.configure(**{"in_flight": in_flight} | choices)
    twin.configure(in_flight=in_flight)
