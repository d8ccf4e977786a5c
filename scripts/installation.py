"""Finds the ComfyUI installation that the user already has, and the interpreter that runs it."""

import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from checkout import ROOT
from environment import venv_program

NOT_FOUND = "no ComfyUI in COMFYUI_PATH, around this checkout, or in comfy/ComfyUI in the home folder"


@dataclass(frozen=True)
class Installation:
    root: Path  # holds main.py
    python: Path

    def child_environment(self) -> dict[str, str]:
        """For a process that uses this installation: it finds the same one, and leaves no bytecode in it."""
        return {**os.environ, "COMFYUI_PATH": str(self.root), "PYTHONDONTWRITEBYTECODE": "1"}


def find_comfyui(checkout: Path = ROOT) -> Installation | None:
    """Look in `COMFYUI_PATH`, then around the checkout, then in comfy-cli's default workspace."""
    # `set COMFYUI_PATH="C:\ComfyUI"` keeps its quotes on Windows.
    if named := os.environ.get("COMFYUI_PATH", "").strip().strip('"'):
        folder = Path(named).expanduser().absolute()
        root = _first_comfyui(folder, folder / "ComfyUI")  # the portable build has it one level down
        if root is None:
            sys.exit(f"COMFYUI_PATH is {named}, which holds no ComfyUI. Name the folder with its main.py, or unset it.")
    else:
        root = _first_comfyui(*checkout.parents, Path.home() / "comfy" / "ComfyUI")
    return Installation(root, _interpreter(root)) if root else None


def _first_comfyui(*folders: Path) -> Path | None:
    return next((path for path in folders if (path / "main.py").is_file() and (path / "comfy").is_dir()), None)


def _interpreter(root: Path) -> Path:
    candidates = [
        *(venv_program(root / name, "python") for name in (".venv", "venv")),
        root.parent / "python_embeded" / "python.exe",
    ]
    if python := next((path for path in candidates if path.is_file()), None):
        return python
    # An environment elsewhere, such as conda's, may be the one that runs us. Only ComfyUI brings this package.
    if importlib.util.find_spec("comfyui_frontend_package"):
        return Path(sys.executable)
    sys.exit(
        f"The ComfyUI in {root} has no .venv, venv or python_embeded, and {sys.executable} lacks its packages. "
        "Activate the environment that you start ComfyUI in, and run this again."
    )
