"""Find out, on all ranks of a group alike, whether they can talk through shared memory."""

from collections.abc import Callable
from typing import Any

from specfx.errors import Unavailable
from specfx.ir.comm import link, segment
from specfx.ir.comm.groups import Group
from specfx.ir.comm.link import SharedWire
from specfx.ir.comm.segment import Segment

ON_SEVERAL_HOSTS = "the ranks are on several hosts"
NOT_SHARDED = "specfx did not shard the model"


def shared_wire(group: Group, all_gather_object: Callable[[Any], list[Any]]) -> SharedWire | str:
    """Or why there is none. Every rank calls this."""
    if group.size > link.MAX_RANKS:
        return f"there are more than {link.MAX_RANKS} ranks"
    try:
        host: Any = segment.host_identity()
    except OSError:
        host = None
    hosts = all_gather_object(host)
    if None in hosts:
        return "the system has no /proc"
    if len(set(hosts)) > 1:
        return ON_SEVERAL_HOSTS

    own = _attempt(lambda: _create(group.size), group.rank) if group.rank == 0 else None
    invitation = all_gather_object(own.invitation if isinstance(own, Segment) else own)[0]
    if isinstance(invitation, str):
        return invitation
    own = own or _attempt(lambda: Segment.join(invitation, group.rank), group.rank)
    if failures := [*filter(None, all_gather_object(own if isinstance(own, str) else None))]:
        return str(failures[0])
    assert isinstance(own, Segment)
    return SharedWire(group, own)


def _create(ranks: int) -> Segment:
    size = link.library().specfx_segment_bytes(ranks)
    try:
        return Segment.create(size)
    except OSError as error:
        cause = f"{segment.FOLDER} cannot hold {size / 2**20:.0f} MiB ({error.strerror})"
        raise Unavailable(cause) from error


def _attempt(make: Callable[[], Segment], rank: int) -> Segment | str:
    try:
        link.library()
        return make()
    except (OSError, Unavailable) as error:
        return f"on rank {rank}, {error}"
