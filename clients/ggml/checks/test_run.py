"""`ork-client run` and the plug-in's refusals, with no model."""

import shutil
import signal
import subprocess
import sys

import pytest

from harness import CLIENT, PLUGIN, execute

RUN = [CLIENT, "--standalone", "run", "--"]


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_the_status_is_the_programs(script, status):
    assert execute([*RUN, "sh", "-c", script], check=False).returncode == status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_while_its_daemon_lives(number):
    script = f"trap '{CLIENT} status; exit $?' INT TERM; echo up; while sleep 0.05; do :; done"
    with subprocess.Popen([*RUN, "sh", "-c", script], stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "up\n"
        run.send_signal(number)
        assert "cpu" in run.stdout.read()
    assert run.returncode == 0


def test_mistakes_are_named_before_the_program_starts(tmp_path):
    for words, message in [
        (["--", "no-such-program"], 'cannot run "no-such-program"'),
        (["--report", tmp_path / "absent/report.json", "--", "echo", "ran"], "cannot write"),
    ]:
        done = execute([CLIENT, "--standalone", "run", *words], check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr


def test_the_plugin_is_found_under_a_prefix(tmp_path):
    for folder in ["bin", "lib/ork"]:
        (tmp_path / folder).mkdir(parents=True)
    client = shutil.copy(CLIENT, tmp_path / "bin")
    plugin = shutil.copy(PLUGIN, tmp_path / "lib/ork/libggml-ork.so")

    done = execute([client, "--standalone", "run", "--", "printenv", "GGML_BACKEND_PATH"])
    assert done.stdout == f"{plugin}\n"


def test_no_thread_setting_is_put_in_the_programs_environment():
    added = set(execute([*RUN, "env"]).stdout.splitlines()) - set(
        execute(["env"]).stdout.splitlines()
    )

    assert any(line.startswith("GGML_BACKEND_PATH=") for line in added)
    assert [line for line in added if line.startswith(("OMP_", "GOMP_", "KMP_"))] == []


@pytest.mark.parametrize(
    ("version", "cause"),
    [
        ('"1.0.0"', 'ggml "1.0.0" has an unknown backend'),
        ('"2.0.0\\n"', 'ggml "2.0.0\\n" has an unknown backend'),
        ("0", "this program's ggml does not give its version"),
    ],
)
def test_an_unknown_ggml_is_declined_in_one_line(tmp_path, version, cause):
    source, ggml = tmp_path / "ggml.c", tmp_path / "libggml-base.so.1"
    source.write_text(
        f"const char *ggml_version(void) {{ return {version}; }}\n"
        "unsigned long ggml_tensor_overhead(void) { return 368; }\n"
    )
    execute(["cc", "-shared", "-fPIC", f"-Wl,-soname,{ggml.name}", "-o", ggml, source])
    script = (
        f"from ctypes import CDLL; CDLL('{ggml}'); ork = CDLL('{PLUGIN}');"
        "print(ork.ggml_backend_score(), ork.ggml_backend_init())"
    )
    done = execute([sys.executable, "-c", script])

    assert done.stdout == "0 0\n"
    assert done.stderr.startswith(f"ork: not in use: {cause}")
    assert done.stderr.count("\n") == 1
