"""A library that is older than its extra declares gets one error, which says what to install."""

import importlib.util
import re
import tomllib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from evenfeed.util import versions


@pytest.fixture
def installed(monkeypatch):
    """Only the libraries that a test puts in this dict are found."""
    found = {}

    def version(library):
        if library not in found:
            raise metadata.PackageNotFoundError(library)
        return found[library]

    versions.require.cache_clear()
    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(versions, "import_module", lambda name: found[f"module {name}"])
    yield found
    versions.require.cache_clear()


@pytest.mark.parametrize("extra", versions.OLDEST)
def test_the_versions_are_those_that_are_declared(extra):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    matches = [
        re.fullmatch(r"(.+)>=([\d.]+)", each) for each in project["optional-dependencies"][extra]
    ]
    assert versions.OLDEST[extra] == dict(match.groups() for match in matches if match)


@pytest.mark.parametrize("version", ["1.0.29", "1.0.4", "0.9.40.dev0"])
def test_an_older_library_is_refused(installed, version):
    installed["timm"] = version
    with pytest.raises(ImportError, match=f"needs timm 1.0.32 or later, and {version} is"):
        versions.require("naflex")


@pytest.mark.parametrize("version", ["2.5.0", "2.5.0a0+b465a58.nv24.09", "2.10.0+cu130", None])
def test_any_other_passes(installed, version):
    if version is not None:
        installed["torch"] = version
    versions.require("torch")


@pytest.mark.parametrize("version", [None, "unknown", "0.0.0", "0+unknown", "0.1.dev1+g6a6daee"])
def test_a_version_that_tells_nothing_passes(installed, version):
    installed["timm"] = version
    versions.require("naflex")


def test_opencv_from_conda_forge_passes(installed):
    installed["opencv-python-headless"] = "4.11.0"
    versions.require("vision")


def test_the_copy_that_is_imported_decides(installed):
    installed["pillow"] = "9.0.1"
    installed["module PIL"] = SimpleNamespace(__version__="9.0.1")
    with pytest.raises(ImportError, match="needs pillow"):
        versions.require("vision")
    installed["module PIL"] = SimpleNamespace(__version__="11.0.0")
    versions.require("vision")


@pytest.mark.parametrize(
    ("module", "library"),
    [
        ("torch", "torch"),
        ("jax", "jax"),
        ("accelerate", "accelerate"),
        ("transformers", "transformers"),
        ("lerobot", "av"),
        ("lightning", "lightning"),
        ("engine.ray.cluster", "ray"),
    ],
)
def test_each_adapter_checks_before_it_uses_its_library(installed, module, library):
    if module == "torch":
        pytest.importorskip("torch")
    installed[library] = "0.0.1"
    spec = importlib.util.find_spec(f"evenfeed.{module}")
    with pytest.raises(ImportError, match=f"needs {library} .* 0.0.1 is installed"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
