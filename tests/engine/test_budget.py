"""A program that finished inside its limits gets its result, and is told what did not fit."""

import hashlib

import pytest

from tests.engine.conftest import PRELOADED, completed, sandbox


def test_rows_that_cannot_be_saved_in_the_memory_left_are_named(jailed_box):
    code = """
        rows = [{"a": i} for i in range(350_000)]
        after = [1]
        open("a", "w").write("x")
        len(rows)"""
    result = completed(jailed_box.run(code, keep_state=True, memory_mb=128))
    assert (result.value, result.files, result.state_dropped) == (350_000, {"a": b"x"}, ["rows"])
    assert "memory_mb" in result.state_dropped_reasons["rows"] and "memory_mb" in result.text()
    assert completed(jailed_box.run("after", state=result.state)).value == [1]


def test_memory_that_the_program_has_freed_is_there_for_saving(box):
    code = "len(b'x' * 2**20 * 85)\nrows = [{'a': i} for i in range(100_000)]"
    assert completed(box.run(code, keep_state=True, memory_mb=128)).state_dropped == []


@pytest.mark.parametrize(
    ("limit", "delay"), [("cpu_s", "while True: pass"), ("timeout_s", "time.sleep(60)")]
)
def test_variable_that_cannot_be_saved_in_the_time_left_is_named(box, limit, delay):
    code = f"""
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        class Slow:
            def __reduce__(self):
                {delay}
        slow, after = Slow(), 1
        7"""
    result = completed(box.run(code, keep_state=True, **{limit: 1.5}))
    assert (result.value, result.state_dropped) == (7, ["slow"])
    assert limit in result.state_dropped_reasons["slow"]


def test_time_spent_waiting_for_tools_is_not_taken_from_the_save(box):
    def wait():
        __import__("time").sleep(1.6)

    result = box.run("rows = [wait()]", tools=[wait], keep_state=True, timeout_s=1.5)
    assert completed(result).state_dropped == []


@pytest.mark.parametrize(
    "value", ["{'a': ['x' * 10**6] * 5000}", "__import__('collections').deque(['x' * 10**6] * 500)"]
)
def test_value_that_cannot_be_rendered_in_the_memory_left_costs_only_itself(jailed_box, value):
    result = completed(jailed_box.run(f"open('a', 'w').write('x')\n{value}", memory_mb=64))
    assert (result.value, result.files) == (None, {"a": b"x"})
    assert "memory_mb" in result.stderr and result.repr


def test_error_whose_message_is_too_large_keeps_its_type(box):
    result = box.run("raise KeyError(['x' * 10**6] * 500)", memory_mb=64)
    assert (result.status, result.error.type) == ("error", "KeyError")


def test_figure_that_cannot_be_drawn_in_the_memory_left_costs_only_itself(servers, mode):
    code = """
        import matplotlib.pyplot as plt
        plt.figure(figsize=(150, 150)); plt.plot([1])
        plt.figure(); plt.plot([2])
        7"""
    with sandbox(servers("--isolation", mode, *PRELOADED)) as box:
        result = completed(box.run(code))
    assert (result.value, len(result.images)) == (7, 1)
    assert "could not be drawn" in result.stderr and "memory_mb" in result.stderr


def test_upload_larger_than_a_value_is_kept_at_the_default_limits(jailed_box):
    data = bytes(range(256)) * (66 * 2**12)
    first = completed(jailed_box.run("", files={"a": data}, keep_state=True, memory_mb=64))
    assert first.state_dropped == []
    code = "import hashlib\nhashlib.file_digest(open('a', 'rb'), 'sha256').hexdigest()"
    later = jailed_box.run(code, state=first.state, memory_mb=64)
    assert completed(later).value == hashlib.sha256(data).hexdigest()


def test_frame_of_a_million_rows_is_kept_and_restored_without_a_second_copy(data_box):
    code = """
        import numpy as np, pandas as pd
        df = pd.DataFrame(np.ones((10**6, 12)), copy=False)"""
    first = completed(data_box.run(code, keep_state=True))
    assert first.state_dropped == []
    later = completed(data_box.run("float(df[11].sum())", state=first.state))
    assert later.value == 10**6
    before_mb = data_box.run("import pandas").usage.peak_memory_mb
    for result in first, later:
        assert result.usage.peak_memory_mb - before_mb < 1.5 * len(first.state) / 2**20


def test_views_that_would_not_fit_the_next_run_as_copies_are_named(box):
    code = "import numpy\nx = numpy.ones(8_000_000); a, b = x[:], x[1:]; note = 'kept'"
    first = completed(box.run(code, keep_state=True, memory_mb=200))
    assert len(first.state_dropped) == 2 and "half of memory_mb" in first.text()
    assert completed(box.run("note", state=first.state, memory_mb=200)).value == "kept"


def test_variable_that_does_not_fit_as_it_loads_is_named_and_the_run_goes_on(box):
    code = "import io\nbuffer = io.BytesIO(bytes(95 * 2**20)); note = 'kept'"
    first = completed(box.run(code, keep_state=True))
    later = completed(box.run("note", state=first.state, memory_mb=160))
    assert later.value == "kept" and "memory_mb" in later.state_dropped_reasons["buffer"]


def test_repr_may_use_blas_when_little_memory_is_left(box):
    code = """
        import numpy, resource
        class Model:
            def __repr__(self): return str((numpy.ones((200, 200)) @ numpy.ones((200, 200)))[0, 0])
        held = b"x" * (105 * 2**20 - resource.getrusage(0).ru_maxrss * 1024)
        Model()"""
    assert completed(box.run(code, memory_mb=128)).repr == "200.0"


def test_daemon_thread_can_allocate_while_the_value_is_encoded(box):
    code = """
        import threading
        def churn():
            while True: bytearray(40_000_000)
        threading.Thread(target=churn, daemon=True).start()
        [[n] for n in range(30_000)]"""
    result = completed(box.run(code))
    assert (len(result.value), result.stderr) == (30_000, "")


def test_measuring_the_memory_left_never_fails_a_native_threads_allocation(servers, mode):
    """Rust aborts at such a failure, and polars starts its threads as a program may be ending."""
    setup = """
        import ctypes, mmap
        failures = []
        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        def allocate(_):
            while True:
                try:
                    mmap.mmap(-1, 2**22, flags=mmap.MAP_PRIVATE).close()
                except OSError:
                    failures.append(1)
        ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_ulong()), None, allocate, None)"""
    with sandbox(servers("--isolation", mode, "--policy", "full")) as box:
        with box.session(setup=setup) as session:
            for _ in range(20):
                assert completed(session.run("{1}")).value == [1]  # A set is rendered under a cap.
            assert completed(session.run("len(failures)")).value == 0
