"""`Http`, which imports httpx only when one is made."""

import os
import ssl as tls
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn, Self

from toolcell._shared.extras import missing_extra

Credentials = Mapping[str, Mapping[str, str | int | float]]


class Http:
    """The web requests that programs may make. Pass it as `http=`, to any number of runs at once.

    A rule is an optional method, then a host, `*.host` or a URL prefix. A bare host means HTTPS on
    port 443. Rules are shown to the model.

    `headers` and `params` map rules to what is added to the requests that match. Those values are
    hidden in responses, unless their names are in `public`. Only the hosts in `private`, or that a
    rule gives as an IP address or `localhost`, may have an address outside the public internet.

    `needs_approval` is a bool, a list of rules, or a plain or async function of any of `method`,
    `url`, `headers` and `body`. `timeout_s` bounds one whole request, and `max_response_mb` a body
    after decompression. `ssl` is a context, or the path of a PEM file of authorities to trust.
    """

    def __init__(
        self,
        allow: Iterable[str],
        *,
        headers: Credentials | None = None,
        params: Credentials | None = None,
        public: Iterable[str] = (),
        private: Iterable[str] = (),
        needs_approval: bool | Iterable[str] | Callable[..., object] = False,
        max_response_mb: float = 64,
        timeout_s: float = 60,
        ssl: tls.SSLContext | str | os.PathLike[str] | None = None,
    ) -> None:
        try:
            from toolcell._http.gateway import Gateway
        except ImportError as error:
            raise missing_extra("Http", "http", error) from None
        self._gateway = Gateway(
            allow, headers, params, public, private, needs_approval, max_response_mb, timeout_s, ssl
        )
        weakref.finalize(self._gateway, self._gateway.connections.close)

    @property
    def needs_approval(self) -> bool:
        """Whether any request may need an approval, which makes a run pausable."""
        return bool(self._gateway.question or self._gateway.approval_rules)

    def __repr__(self) -> str:
        return f"Http(allow={[str(rule) for rule in self._gateway.allowed]})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Http holds credentials, and so cannot be pickled: make another")
