"""See and steer the cache of compiled graphs."""

from contextlib import contextmanager
from unittest import mock

from specfx.backend.dynamo.frames import Frames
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
    with mock.patch.object(Frames, "run", side_effect=Traces):
        yield
