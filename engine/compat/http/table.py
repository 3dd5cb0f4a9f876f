"""The rows of `table.PATCHES` that lead HTTP libraries to the tool."""

from typing import Any

from engine.compat import moments
from engine.compat.http import connections, pools, switch
from engine.compat.patch import Patch

HTTP_PATCHES: tuple[Patch[Any], ...] = (
    Patch(
        "the queue that requests are sent through",
        moments.JOB,
        switch.use_calls,
        why="a library is patched once, perhaps in the zygote, and each executor has its own",
        test="test_preloaded_libraries_make_requests",
    ),
    Patch(
        "http.client",
        moments.IMPORTED,
        connections.connect_http_client,
        why="there are no sockets, so a connection writes to the tool",
        test="test_library_gives_the_same_results_as_outside_the_jail",
    ),
    Patch(
        "urllib.request",
        moments.IMPORTED,
        connections.raise_url_errors,
        why="it makes a URLError only of what fails before the response is read",
        test="test_failure_is_the_same_error_as_outside_the_jail",
    ),
    Patch(
        "urllib3.connection",
        moments.IMPORTED,
        connections.connect_urllib3,
        why="it connects by itself, and has its own error for each step that can fail",
        test="test_failure_is_the_same_error_as_outside_the_jail",
    ),
    Patch(
        "urllib3.util.wait",
        moments.IMPORTED,
        connections.never_poll,
        why="a pool polls a connection before it uses it again, and botocore for a 100 Continue",
        test="test_library_gives_the_same_results_as_outside_the_jail",
    ),
    Patch(
        "urllib3.util.retry",
        moments.IMPORTED,
        connections.never_retry_refusals,
        why="a rule would refuse the request again, and a person would be asked again",
        test="test_refusal_is_the_librarys_own_error_and_is_not_retried",
    ),
    Patch(
        "requests.adapters",
        moments.IMPORTED,
        connections.adapt_requests,
        why="it insists on a file of certificates, which may be in /etc and would not be used",
        test="test_programs_own_tls_settings_and_proxies_have_no_effect",
    ),
    *(
        Patch(
            name,
            moments.IMPORTED,
            pools.connect_pools,
            why="there are no sockets, so a pool hands its requests to the tool",
            test="test_library_gives_the_same_results_as_outside_the_jail",
        )
        for name in ("httpcore", "httpcore2")
    ),
    *(
        Patch(
            f"{name}._transports.default",
            moments.IMPORTED,
            pools.skip_certificates,
            why="each client would read certificates, which may be in /etc and would not be used",
            test="test_programs_own_tls_settings_and_proxies_have_no_effect",
        )
        for name in ("httpx", "httpx2")
    ),
)
