"""See and steer the cache of compiled graphs."""

from contextlib import contextmanager
from unittest import mock

from specfx.cache import cache_folder


class Traces(AssertionError):
    """A call has gone to Dynamo."""


def stored_graphs():
    return sorted(cache_folder().glob("graph-*"))


def remove_stored_graphs():
    for path in stored_graphs():
        path.unlink()


@contextmanager
def without_dynamo():
    # By name, since importing Dynamo imports Triton, which conftest.py must first set up.
    with mock.patch("specfx.backend.dynamo.frames.Frames.run", side_effect=Traces):
        yield
