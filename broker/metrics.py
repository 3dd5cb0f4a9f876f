"""What `/metrics` reports. Every label value is one of the server's own words."""

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 600)

RUNS = Counter("toolcell_runs", "Runs that have ended.", ["outcome"])
RUN_SECONDS = Histogram("toolcell_run_seconds", "From request to response.", buckets=_BUCKETS_S)
TOOL_CALLS = Counter("toolcell_tool_calls", "Tool calls that have ended.", ["outcome"])
RUNS_IN_FLIGHT = Gauge("toolcell_runs_in_flight", "Runs that have an executor.")
RUNS_QUEUED = Gauge("toolcell_runs_queued", "Runs that wait for an executor.")
EXECUTORS_READY = Gauge("toolcell_executors_ready", "Confined executors that wait for a run.")
SESSIONS = Gauge("toolcell_sessions", "Live sessions.")
SESSIONS_ENDED = Counter("toolcell_sessions_ended", "Sessions that have ended.", ["reason"])
SESSIONS_REFUSED = Counter("toolcell_sessions_refused", "Sessions refused at --max-sessions.")
CONNECTIONS = Gauge("toolcell_connections", "Open WebSockets.")
ZYGOTE_RESTARTS = Counter("toolcell_zygote_restarts", "Times that the zygote had to be replaced.")
