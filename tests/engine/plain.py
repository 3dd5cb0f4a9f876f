"""What plain CPython prints for each program of a corpus: `python plain.py CORPUS [MODULE...]`.

Each program runs as a script in an empty folder, in a fork of an interpreter that has imported the
modules, and ends through the interpreter's own exit.
"""

import gc
import importlib
import json
import os
import runpy
import sys
import tempfile
import tomllib
from pathlib import Path


def main(corpus, *modules):
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # Or each exit spends most of its time on those modules.
    printed = {}
    for name, code in tomllib.loads(Path(corpus).read_text()).items():
        folder = tempfile.mkdtemp(dir=".")
        if not (pid := os.fork()):
            os.dup2(os.open(f"{folder}.out", os.O_WRONLY | os.O_CREAT), 1)
            os.chdir(folder)
            Path("program.py").write_text(code)
            sys.argv[:], sys.path[0] = ["program.py"], os.getcwd()
            runpy.run_path("program.py", run_name="__main__")
            return
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        printed[name] = [status, Path(f"{folder}.out").read_bytes().decode()]
    json.dump(printed, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
