import gc
import logging
import os
import signal

import pytest
from hypothesis import settings
from services import database, gitea, postgres, redis  # noqa: F401

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("quick")
# A shell makes a background job ignore Ctrl-C. The commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(20_000)  # As in a gateway.


def pytest_addoption(parser):
    parser.addoption("--data", metavar="DIR", help="a folder of outside data sets; tests that take `data` need it")
    parser.addoption("--no-skips", action="store_true", help="fail a test that is skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


def needs_data(item):
    is_parameter = hasattr(item, "callspec") and "data" in item.callspec.params
    return "data" in item.fixturenames and not is_parameter


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--data"):
        config.hook.pytest_deselected(items=list(filter(needs_data, items)))
        items[:] = [item for item in items if not needs_data(item)]


def pytest_collection_finish():
    """What the tests have imported stays loaded. Examining it for garbage again and again would take a minute."""
    gc.freeze()


@pytest.fixture(scope="session")
def data(request):
    return request.config.invocation_params.dir / request.config.getoption("--data")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Each test has a state folder of its own, and none of the developer's settings."""
    for name in [name for name in os.environ if name.startswith("TOOLBUS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TOOLBUS_HOME", str(folder := tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("TOOLBUS_SEMANTIC", "off")
    return folder


@pytest.fixture(autouse=True)
def usual_logging():
    """A server in the tests' own process may set a level, which the next test must not inherit."""
    for name, log in list(logging.root.manager.loggerDict.items()):
        if name.startswith("toolbus") and isinstance(log, logging.Logger):
            log.setLevel(logging.NOTSET)
