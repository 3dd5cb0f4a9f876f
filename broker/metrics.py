"""What `/metrics` reports. Every label value is a word of the server's own or a tenant's name."""

import copy
import functools
from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.registry import REGISTRY, Collector

from broker.identity import OPERATOR

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600)

RUNS = Counter("toolcell_runs", "Runs that have ended.", ["outcome"])
RUN_SECONDS = Histogram("toolcell_run_seconds", "From request to response.", buckets=_BUCKETS_S)
TOOL_CALLS = Counter("toolcell_tool_calls", "Tool calls that have ended.", ["outcome"])
RUNS_IN_FLIGHT = Gauge("toolcell_runs_in_flight", "Runs that have an executor.")
RUNS_COMPUTING = Gauge("toolcell_runs_computing", "Runs in flight that use or want a CPU.")
RUNS_QUEUED = Gauge("toolcell_runs_queued", "Runs that wait for an executor.")
EXECUTORS_READY = Gauge("toolcell_executors_ready", "Confined executors that wait for a run.")
FREE_MEMORY = Gauge("toolcell_free_memory_bytes", "What the host, or the cgroup, has left.")
SESSIONS = Gauge("toolcell_sessions", "Live sessions.")
SESSIONS_ENDED = Counter("toolcell_sessions_ended", "Sessions that have ended.", ["reason"])
SESSIONS_REFUSED = Counter("toolcell_sessions_refused", "Sessions refused at --max-sessions.")
CONNECTIONS = Gauge("toolcell_connections", "Open WebSockets.")
ZYGOTE_RESTARTS = Counter("toolcell_zygote_restarts", "Times that the zygote had to be replaced.")
TENANTS_RELOADS = Counter("toolcell_tenants_reloads", "Reads of --tenants at SIGHUP.", ["outcome"])

TENANT_RUNS = Counter("toolcell_tenant_runs", "Runs that have ended.", ["tenant", "outcome"])
TENANT_CPU = Counter("toolcell_tenant_cpu_seconds", "The CPU time of those runs.", ["tenant"])
TENANT_TOOL_CALLS = Counter("toolcell_tenant_tool_calls", "Their tool calls.", ["tenant"])
TENANT_IN_FLIGHT = Gauge("toolcell_tenant_runs_in_flight", "Runs with an executor.", ["tenant"])
TENANT_QUEUED = Gauge("toolcell_tenant_runs_queued", "Runs that wait for one.", ["tenant"])
TENANT_SESSIONS = Gauge("toolcell_tenant_sessions", "Live sessions.", ["tenant"])


_labelled = functools.cache(Counter.labels)  # `labels` is too slow for every run and call.


def count(counter: Counter, *labels: str, amount: float = 1) -> None:
    _labelled(counter, *labels).inc(amount)


class _OneTenant(Collector):
    def __init__(self, tenant: str) -> None:
        self._tenant = tenant

    def collect(self) -> Iterator[Metric]:
        for metric in map(copy.copy, REGISTRY.collect()):
            metric.samples = [s for s in metric.samples if s.labels.get("tenant") == self._tenant]
            if metric.samples:
                yield metric


def report(tenant: str) -> str:
    """A tenant sees only its own figures. The server's own token sees all."""
    return generate_latest(REGISTRY if tenant == OPERATOR else _OneTenant(tenant)).decode()
