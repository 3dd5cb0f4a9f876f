"""Files go in and come out unchanged, and only those that the run wrote come out."""

import contextlib
import gzip
import io
import random
import sqlite3
import zipfile

from tests.engine.conftest import completed, sandbox
from tests.harness import Server


def test_bytes_are_unchanged_both_ways(jailed_box):
    files = {
        "deep/er/ü b.bin": random.randbytes(1_500_000),
        "empty": b"",
        "saved.csv": b"\xef\xbb\xbfa;b\r\n1;2\r\n",
    }
    code = "import shutil\nfor name in names: shutil.copy(name, name + '.copy')"
    result = jailed_box.run(code, files=files, inputs={"names": list(files)})
    assert completed(result).files == {f"{name}.copy": data for name, data in files.items()}


def test_only_changed_content_comes_back(jailed_box):
    code = (
        "import os\nopen('same', 'w').write('1')\nopen('edited', 'w').write('2')\nos.remove('gone')"
    )
    files = dict.fromkeys(["same", "edited", "gone", "untouched"], b"1")
    assert completed(jailed_box.run(code, files=files)).files == {"edited": b"2"}


def test_files_left_open_are_finished(box):
    code = """
        import gzip, zipfile
        held = [open("a.txt", "w"), gzip.open("b.gz", "wt"), zipfile.ZipFile("c.zip", "w")]
        held[0].write("a"); held[1].write("b"); held[2].writestr("inner", "c")"""
    files = completed(box.run(code)).files
    assert (files["a.txt"], gzip.decompress(files["b.gz"])) == (b"a", b"b")
    assert zipfile.ZipFile(io.BytesIO(files["c.zip"])).read("inner") == b"c"


def test_database_left_open_comes_back_whole_in_one_file(box, tmp_path):
    code = """
        import sqlite3
        db = sqlite3.connect("a.db")
        db.executescript("pragma journal_mode=wal; create table t(a); insert into t values (1)")
        db.execute("insert into t values ('not committed')").rowcount"""
    files = completed(box.run(code)).files
    assert list(files) == ["a.db"]
    (tmp_path / "a.db").write_bytes(files["a.db"])
    with contextlib.closing(sqlite3.connect(tmp_path / "a.db")) as db:
        assert db.execute("select a from t").fetchall() == [(1,)]


def test_temporary_files_left_open_stay_behind(box):
    code = "import tempfile\nf, d = tempfile.NamedTemporaryFile(), tempfile.TemporaryDirectory()\n"
    assert completed(box.run(code + "open(d.name + '/a', 'w').write('x')")).files == {}


def test_files_come_back_after_an_exception_and_a_change_of_folder(jailed_box):
    result = jailed_box.run(
        "import os\nos.mkdir('d'); os.chdir('d')\nopen('a', 'w').write('x')\n1/0"
    )
    assert (result.status, result.files) == ("error", {"d/a": b"x"})


def test_only_regular_files_with_usable_names_come_back(jailed_box):
    code = """
        import os
        os.symlink(os.__file__, "link"); os.symlink(".", "loop"); os.mkfifo("pipe")
        open(b"\\xff", "w").close(); open("real", "w").close()"""
    result = completed(jailed_box.run(code))
    assert result.files == {"real": b""}
    assert "not valid Unicode" in result.stderr
    assert "'link' is left out" in result.stderr


def test_given_module_can_be_imported(jailed_box):
    result = completed(jailed_box.run("import rates\nrates.EUR", files={"rates.py": b"EUR = 2"}))
    assert (result.value, result.files) == (2, {})


def test_mount_is_read_but_neither_written_nor_returned_nor_kept(mode, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mounted")
    folder.chmod(0o755)  # A server that root starts runs programs as nobody.
    (folder / "a.txt").write_text("shared")
    with Server("--isolation", mode, "--mount", f"{folder}:ref") as server, sandbox(server) as box:
        result = box.run("print(open('ref/a.txt').read())\nopen('ref/b', 'w')", keep_state=True)
        assert (result.stdout, result.files) == ("shared\n", {})
        assert "read-only" in result.error.message
        assert b"a.txt" not in result.state
        assert "mount" in box.run("1", files={"ref/c": b""}).error.message
