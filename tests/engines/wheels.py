"""Installs an engine's own wheel outside the repository, without what needs a GPU, so that its Python code can run.

Each engine gets a virtual environment that also sees this one's packages, so torch is not downloaded again.
"""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement

VERSIONS = {"vllm": "0.36.0", "sglang": "1.0.1"}
# These would bring another torch, or need a GPU to be imported.
_LEFT_OUT = re.compile(
    r"torch.*|timm|cuda-.*|nv(idia|shmem|tx).*|flashinfer.*|sgl-.*|sglang-kernel|.*kernels|tilelang|tokenspeed.*"
    r"|pynvvideocodec|fastsafetensors|instanttensor|outlines|modelscope|py-spy|datasets|tml-renderers",
    re.IGNORECASE,
)


def python_with(engine: str) -> Path:
    """Return the Python of the environment that holds `engine`, which is made on first use."""
    cache = Path(os.environ.get("ENGINE_WHEELS") or Path.home() / ".cache/draftsmith-engines")
    folder = cache / f"{engine}-{VERSIONS[engine]}-{sys.implementation.cache_tag}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "installed").exists():
            venv.create(folder, clear=True, with_pip=True)
            _share_packages(folder)
            _install(folder, engine)
            (folder / "installed").touch()
        _share_packages(folder)  # Another clone may have made it.
    return folder / "bin/python"


def _packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))


def _share_packages(folder: Path) -> None:
    (_packages(folder) / "project.pth").write_text(sysconfig.get_path("purelib"))


def _install(folder: Path, engine: str) -> None:
    pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    wheel = f"{engine}=={VERSIONS[engine]}"
    subprocess.run([*pip, "--no-deps", "--only-binary", engine, wheel], check=True)
    (installed,) = distributions(name=engine, path=[str(_packages(folder))])
    listed = [Requirement(line) for line in installed.requires or ()]
    needed = [each for each in listed if not each.marker or each.marker.evaluate({"extra": ""})]
    subprocess.run([*pip, *(str(each) for each in needed if not _LEFT_OUT.fullmatch(each.name))], check=True)
