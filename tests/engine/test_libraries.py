"""Libraries share nothing between runs, and do not size themselves by the host."""

import pytest

from tests.engine.conftest import PRELOADED, completed


def test_runs_share_no_random_state(servers, mode):
    code = """
        import os, random, tempfile, uuid, numpy as np, pandas as pd
        [random.random(), np.random.rand(), np.random.default_rng().random(), uuid.uuid4(),
         os.path.basename(tempfile.mkdtemp()), str(pd.Series(range(99)).sample(20).tolist())]"""
    with servers("--isolation", mode, *PRELOADED).connect() as client:
        draws = [client.value(code) for _ in range(4)]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4] * 6


def test_pools_do_not_grow_with_the_hosts_cores(servers, mode):
    """On a host with any number of cores, some pool that followed them would show here."""
    code = """
        import numpy as np, duckdb, polars, pyarrow, threadpoolctl
        np.ones((300, 300)) @ np.ones((300, 300))
        blas = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        [(duck,)] = duckdb.sql("select current_setting('threads')").fetchall()
        [blas, pyarrow.cpu_count(), pyarrow.io_thread_count(), polars.thread_pool_size(), duck]"""
    with servers("--isolation", mode, *PRELOADED).connect() as client:
        assert client.value(code) == [[1], 1, 3, 3, 3]


def test_chart_without_preload_is_silent_and_leaves_no_cache(box):
    result = completed(box.run("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()"))
    assert (len(result.images), result.files, result.stderr) == (1, {}, "")


def test_preloaded_module_is_there_before_the_program(data_box):
    code = "import sys\n[name in sys.modules for name in ('pandas', 'scipy')]"
    assert completed(data_box.run(code)).value == [True, False]


@pytest.mark.parametrize("name", ["websockets", "structlog", "psutil", "click", "engine", "jail"])
def test_program_starts_without_the_servers_modules(client, name):
    assert client.value(f"import sys\n{name!r} in sys.modules") is False
