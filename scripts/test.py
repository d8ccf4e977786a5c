"""Runs every check: ruff, mypy, the tests, and the tests that need ComfyUI. Unknown arguments go to pytest."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from checkout import PACKAGE, ROOT
from environment import VENV, host_test_tools, own_python, venv_program
from installation import NOT_FOUND, find_comfyui

Outcome = tuple[bool, str]  # whether the step passed, and its line in the summary


def check_style(_: list[str]) -> Outcome:
    ruff = venv_program(VENV, "ruff")
    codes = [subprocess.run([ruff, *command], cwd=ROOT).returncode for command in (["check"], ["format", "--check"])]
    return not any(codes), "ruff check, ruff format"


def check_types(_: list[str]) -> Outcome:
    """mypy names a package after its folder, and the checkout's name may have a hyphen, so it checks a copy."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("nodes", "backends"):
            shutil.copytree(ROOT / name, copy / PACKAGE / name)
        shutil.copy2(ROOT / "__init__.py", copy / PACKAGE)
        for name in ("scripts", "benchmarks"):
            shutil.copytree(ROOT / name, copy / name)
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
        return not subprocess.run([venv_program(VENV, "mypy"), *options, "."], cwd=copy).returncode, "mypy"


def run_unit_tests(arguments: list[str]) -> Outcome:
    return _pytest([venv_program(VENV, "pytest"), *arguments])


def run_host_tests(arguments: list[str]) -> Outcome:
    comfyui = find_comfyui()
    if comfyui is None:
        return True, f"host tests were SKIPPED: {NOT_FOUND}"
    runner: list[str | Path] = [comfyui.python, ROOT / "scripts" / "host_pytest.py", host_test_tools(comfyui.python)]
    passed, counts = _pytest([*runner, "-o", "testpaths=tests/host", *arguments], comfyui.child_environment())
    return passed, f"{counts}, with the ComfyUI in {comfyui.root}"


def _pytest(command: list[str | Path], environment: dict[str, str] | None = None) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        code = subprocess.run([*command, f"--junitxml={results}"], cwd=ROOT, env=environment).returncode
        if not results.exists():
            return False, "pytest did not start"
        suite = ElementTree.parse(results).getroot()[0].attrib
    failed, skipped = int(suite["failures"]) + int(suite["errors"]), int(suite["skipped"])
    return not code, f"{int(suite['tests']) - failed - skipped} passed, {failed} failed, {skipped} skipped"


STEPS: dict[str, Callable[[list[str]], Outcome]] = {
    "style": check_style,
    "types": check_types,
    "unit": run_unit_tests,
    "host": run_host_tests,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", action="append", choices=STEPS, help="run this step alone; may be repeated")
    options, pytest_arguments = parser.parse_known_args()
    own_python()

    summary, failures = [], 0
    for name in options.only or STEPS:
        print(f"\n== {name} ==", flush=True)
        start = time.monotonic()
        passed, text = STEPS[name](pytest_arguments)
        failures += not passed
        summary.append(f"{name:<6}{'ok' if passed else 'FAILED':<7}{time.monotonic() - start:>5.0f} s  {text}")
    print("\n== summary ==", *summary, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
