import pytest

from tests.support.interpreter import quick_interpreter
from tests.support.targets import TARGETS, ready


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    with ready(request.param) as target:
        yield target


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    with quick_interpreter():
        yield
