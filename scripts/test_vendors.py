"""Checks npu against the real torch_npu, and neuron_bmm on a real XLA device. Needs Linux, but no accelerator.

Each library pins its own torch, so each gets its own environment: about 1 GB for ascend and 7 GB for xla.
ascend needs the CPU build of torch: if pip cannot find it, set PIP_EXTRA_INDEX_URL to PyTorch's CPU index.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from checkout import ROOT
from environment import python_with

CHECKS = ROOT / "tests" / "vendors"
CANN_LIBRARIES = ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")


def _symbols(libraries: list[Path], kind: str) -> set[str]:
    return set(subprocess.check_output(["nm", "--dynamic", "--just-symbols", kind, *libraries], text=True).split())


def _stand_in_for_cann(environment: Path) -> Path:
    """A folder of libraries whose every function returns an error. torch_npu then imports and finds no device."""
    packages = next(environment.glob("lib/python*/site-packages"))
    vendor = [*packages.glob("torch_npu/*.so"), *packages.glob("torch_npu/lib/*.so")]
    supplied = _symbols([*vendor, *packages.glob("torch/lib/*.so")], "--defined-only")
    # Python supplies its own symbols, and the system's carry a version.
    missing = sorted(
        name
        for name in _symbols(vendor, "--undefined-only") - supplied
        if "@" not in name and not name.startswith(("Py", "_Py", "_ITM", "__", "_ZTH"))
    )
    source = "".join(f"int {name}(void) {{ return 1; }}\n" for name in missing if name.isidentifier())
    folder = environment / "cann"
    folder.mkdir(exist_ok=True)
    for name in CANN_LIBRARIES:
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", str(folder / f"lib{name}.so")]
        subprocess.run(command, input=source, text=True, check=True)
    return folder


def check(name: str, pytest_arguments: list[str]) -> bool:
    folder = ROOT / f".venv-{name}"
    python = python_with(folder, CHECKS / f"requirements-{name}.txt")
    settings = {"PJRT_DEVICE": "CPU"} if name == "xla" else {"LD_LIBRARY_PATH": str(_stand_in_for_cann(folder))}
    command = [python.with_name("pytest"), CHECKS / f"check_{name}.py", "--disable-warnings", *pytest_arguments]
    return not subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | settings).returncode


def main() -> int:
    names = ("ascend", "xla")
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=names, help="check this vendor alone")
    options, pytest_arguments = parser.parse_known_args()
    results = {name: check(name, pytest_arguments) for name in names if options.only in (None, name)}
    for name, passed in results.items():
        print(f"{name:<7}{'ok' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
