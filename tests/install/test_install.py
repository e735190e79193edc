"""Each extra works with nothing else installed, and the quickstart runs outside the checkout."""

import shutil
import tomllib

import pytest

from tests.docs.blocks import blocks_of
from tests.docs.package import build_wheel, make_environment, make_repository
from tests.support import ROOT, run_command

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
QUICKSTART = ROOT / "docs/index.md"
ROBOTS = ROOT / "tests/fixtures/lerobot/v3.0"
USES = {
    "accelerate": "from evenfeed.accelerate import *",
    "datasets": "import datasets; Loader(datasets.Dataset.from_dict({'x': [1]}), 1).peek()",
    "examples": "import PIL, sklearn, torchvision, evenfeed.torch",
    "fast": "from evenfeed.fetch.copying import _compile; _compile()",
    "files": "open('a', 'w').write('1'); Loader(JsonLines('a'), 1).peek()",
    "gpu-decode": "import numpy, evenfeed.vision as v; images = [(numpy.ones((9, 9)), 0)]; "
    "v.image_loader(images, size=4, decode='gpu', device='cpu').peek()",
    "jax": "from evenfeed.jax import *; DataLoader(range(2), 2).peek()",
    "lerobot": f"from evenfeed.lerobot import *; Loader(episodes('{ROBOTS}'), 2).peek()",
    "lightning": "from evenfeed.lightning import *",
    "naflex": "from evenfeed.vision import *",
    "plot": "from evenfeed.tools import main; main('plan 9 --batch-size 2 --plot a.png'.split())",
    "ray": "import evenfeed.engine.ray.pool",
    "torch": "from evenfeed.torch import *; DataLoader(range(2), 2).peek()",
    "transformers": "from evenfeed.transformers import *",
    "vision": "from evenfeed.vision import CropFlipNormalize, ImageFolder, ResizedCrop",
}
WITH_TORCH = {
    "accelerate",
    "examples",
    "gpu-decode",
    "lightning",
    "naflex",
    "torch",
    "transformers",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_repository(tmp_path_factory.mktemp("package"))


@pytest.fixture(scope="module")
def wheel(source):
    return build_wheel(source)


@pytest.fixture(scope="module")
def torch_packages(tmp_path_factory):
    """PyTorch takes gigabytes, so the environments that need it share one copy."""
    folder = tmp_path_factory.mktemp("torch")
    _, pip = make_environment(folder)
    run_command(*pip, "install", "--no-compile", "torch")
    yield next(folder.glob("lib/*/site-packages"))
    shutil.rmtree(folder)


@pytest.fixture
def install(request, tmp_path):
    """Installs a requirement into a new environment, and returns its Python."""
    folder = tmp_path / "venv"

    def install(requirement, *, with_torch, cwd=None):
        python, pip = make_environment(folder)
        if with_torch:
            packages = request.getfixturevalue("torch_packages")
            (next(folder.glob("lib/*/site-packages")) / "torch.pth").write_text(str(packages))
            torchrun = folder / "bin/torchrun"
            torchrun.write_text(f'#!/bin/sh\nexec {python} -m torch.distributed.run "$@"')
            torchrun.chmod(0o755)
        run_command(*pip, "install", "--no-compile", requirement, cwd=cwd)
        return python

    yield install
    shutil.rmtree(folder)


@pytest.mark.parametrize("extra", sorted(set(EXTRAS) - {"dev", "docs", "peers"}))
def test_an_extra_works_by_itself(extra, wheel, install, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    python = install(f"{wheel}[{extra}]", with_torch=extra in WITH_TORCH)
    run_command(python, "-c", f"from evenfeed import *; {USES[extra]}", cwd=tmp_path)


@pytest.mark.parametrize("origin", ["clone", "wheel", "git"])
def test_the_quickstart_runs(origin, source, wheel, install, tmp_path):
    requirements = {
        "clone": blocks_of(QUICKSTART)[0].code.removeprefix("pip install ").strip('"\n'),
        "wheel": f"{wheel}[torch]",
        "git": f"evenfeed[torch] @ git+file://localhost{source}",
    }
    python = install(requirements[origin], with_torch=True, cwd=source)
    run_command(python, ROOT / "tests/docs/blocks.py", QUICKSTART, cwd=tmp_path)
