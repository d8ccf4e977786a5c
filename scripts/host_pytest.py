"""Runs pytest from a folder of tools: `host_pytest.py FOLDER [pytest arguments]`.

PYTHONPATH would not do: the portable Windows build ignores it, and servers started by the tests would inherit it.
"""

import sys

if __name__ == "__main__":
    sys.path.insert(0, sys.argv.pop(1))
    import pytest

    sys.exit(pytest.main())
