"""Who a client is, once it has authenticated."""

from msgspec import Struct

from toolcell._shared.limits import MAX_COUNT, Limits
from toolcell._shared.protocol import Policy

OPERATOR = "default"  # The tenant that holds the server's own token.


class Identity(Struct, frozen=True):
    """What the holder of a token may ask for."""

    ceilings: Limits  # A run may lower these, and gets them if it does not.
    loosest_policy: Policy
    tenant: str = OPERATOR
    # Over all of the tenant's connections.
    max_runs: int = MAX_COUNT
    max_sessions: int = MAX_COUNT
