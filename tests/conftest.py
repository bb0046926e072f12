import logging
from pathlib import Path

import pytest

from halfstep.models.yolo.architectures import ARCHITECTURES
from tests.small_models import narrow_yolos
from tests.support import Command

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the guarantees are tested")


@pytest.fixture(scope="session")
def device_name(request):
    return request.config.getoption("--device")


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the real datasets in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def narrow_models(monkeypatch):
    for name, architecture in narrow_yolos().items():
        monkeypatch.setitem(ARCHITECTURES, name, architecture)


@pytest.fixture
def halfstep(capsys, tmp_path, monkeypatch, narrow_models):
    """Runs a command in this process, from an empty working folder, on the narrowed models."""
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def messages(caplog):
    """The package's log, which does not reach the root logger."""
    logger = logging.getLogger("halfstep")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
