"""The forms in which users get the pack, made from the files as they are now, committed or not."""

import os
import shutil
import subprocess

from checkout import ROOT
from environment import VENV, venv_program


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make_repository(folder):
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Pack"]):
        run(*git, *command, cwd=folder)
    return folder


def make_registry_zip(repository):
    """What `comfy node publish` would upload. comfy-cli sends no telemetry here, and keeps no settings."""
    home = repository.parent / "home"
    environment = os.environ | {"DO_NOT_TRACK": "1", "HOME": str(home), "USERPROFILE": str(home)}
    run(venv_program(VENV, "comfy"), "--skip-prompt", "node", "pack", cwd=repository, env=environment)
    return repository / "node.zip"
