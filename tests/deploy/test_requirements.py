"""The pins that the image installs still satisfy pyproject.toml. If not, run scripts/lock."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
WANTED = {
    "requirements.txt": PROJECT["dependencies"] + EXTRAS["http"],
    "requirements-data.txt": PROJECT["dependencies"] + EXTRAS["http"] + EXTRAS["data"],
}
# What requests and httpx require. The server's own dependencies require nothing on Linux.
INDIRECT = {"anyio", "certifi", "charset-normalizer", "idna", "typing-extensions", "urllib3"}


def pins(file):
    lines = [line for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    for line in lines:
        assert re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line), "not a plain pin"
    return [Requirement(line) for line in lines]


@pytest.mark.parametrize("file", WANTED)
def test_each_dependency_is_pinned_within_its_range(file):
    for wanted in map(Requirement, WANTED[file]):
        named = [pin for pin in pins(file) if pin.name == canonicalize_name(wanted.name)]
        versions = [exact.version for pin in named for exact in pin.specifier]
        assert versions and all(map(wanted.specifier.contains, versions)), f"{wanted}: {versions}"


def test_plain_image_pins_nothing_that_the_project_has_dropped():
    pinned = {
        pin.name for pin in pins("requirements.txt") if not pin.marker or pin.marker.evaluate()
    }
    wanted = {canonicalize_name(Requirement(line).name) for line in WANTED["requirements.txt"]}
    assert pinned == wanted | INDIRECT


def test_both_images_run_the_server_on_the_same_versions():
    def versions(file):
        return {(pin.name, pin.specifier) for pin in pins(file)}

    assert versions("requirements.txt") < versions("requirements-data.txt")
