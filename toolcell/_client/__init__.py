"""The client of the wire protocol, shared by `Sandbox` and `AsyncSandbox`.

To follow a run, read `core`, `pool`, `connection`, `request` and `run` in that order. A run hands
its tool calls to `calls`, its large transfers to `blobs`, and what the program left to `delivery`.
A call is decoded in `arguments`, and made in `invoke`. A session is `session`, which sends the
requests of `session_jobs` to one `session_process` after another. `tracing` has the spans.
"""
