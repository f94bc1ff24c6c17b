"""The programs that the wheel installs."""

import json
import subprocess
import sys
from pathlib import Path

import ork

COMMANDS = Path(sys.executable).parent


def output(*command):
    return subprocess.check_output(command, text=True)


def test_the_commands_are_beside_python():
    assert output(COMMANDS / "ork-daemon", "--version").startswith("ork-daemon ")
    status = json.loads(output(COMMANDS / "ork-client", "--standalone", "status", "--json"))
    assert status["backends"][-1]["state"] == "ready"


def test_run_finds_the_packages_plugin():
    run = [COMMANDS / "ork-client", "--standalone", "run", "--"]
    plugin = Path(output(*run, "printenv", "GGML_BACKEND_PATH").strip())
    assert plugin == Path(ork.__file__).with_name("libggml_ork.so").resolve()


def test_importing_ork_imports_no_framework():
    assert (
        output(sys.executable, "-c", "import ork, sys; print('torch' in sys.modules)") == "False\n"
    )
