"""What a user is told: of a model that Ork takes, of the gain, and of why nothing ran."""

import json
import re

from harness import CLIENT, PLUGIN, announcements, execute, serving, through_ork

SHORT = ["-p", 8, "-n", 2, "-r", 1]


def test_a_model_gets_one_line_that_agrees_with_explain(each_build, smollm2, ork):
    outcome = through_ork(ork, [each_build / "llama-bench", "-m", smollm2, *SHORT])
    fit = json.loads(execute([CLIENT, *ork, "explain", "--model", smollm2, "--json"]).stdout)

    [line] = announcements(outcome.stderr)
    assert line.startswith(f'ork: took {fit["share"]:.0%} of "{smollm2.name}"')
    assert line.endswith("prompts will run on cpu, and decoding on cpu")
    assert re.search(r"\d+ on cpu \(100%\)$", outcome.stderr)


def test_a_session_keeps_its_name_when_the_daemon_restarts(build, smollm2, daemon):
    def names():
        return {(it["name"], it["priority"]) for it in daemon.status()["clients"] if it["ops"]}

    server = ["--", build / "llama-server", "-m", smollm2, "-c", 256]
    with serving([CLIENT, "run", *daemon.options, *server]) as llama:
        llama.chat("Hello", 1)
        assert names() == {(smollm2.name, "normal")}
        daemon.restart()
        llama.chat("Hello", 1)
        assert names() == {(smollm2.name, "normal")}
    options = ["--name", "chat", "--priority", "batch"]
    with serving([CLIENT, "run", *daemon.options, *options, *server]) as llama:
        llama.chat("Hello", 1)
        assert ("chat", "batch") in names()


def test_compare_has_each_of_llama_benchs_rows(build, smollm2, ork):
    bench = [build / "llama-bench", "-m", smollm2, *SHORT]
    done = execute([CLIENT, "compare", *ork, "--rounds", 1, "--json", "--", *bench])
    report = json.loads(done.stdout)

    assert [row["test"] for row in report["rows"]] == ["pp8", "tg2"]
    assert report["shares"]["cpu"] == 1


def test_doctor_knows_a_build_that_can_use_ork(each_build, ork):
    done = execute([CLIENT, *ork, "doctor", each_build / "llama-server", "--json"], check=False)
    [finding] = (it for it in json.loads(done.stdout)["findings"] if it["topic"] == "program")

    assert finding["level"] == "ok"
    assert "it has ggml 0." in finding["detail"]


def test_the_last_line_says_why_nothing_ran(build, smollm2, ork, tmp_path):
    bench = [build / "llama-bench", "-m", smollm2, *SHORT]
    for options, more, cause in [
        (ork, ["-ngl", 0], "`-ngl 0` keeps the model off Ork"),
        (["--socket", tmp_path / "absent.sock"], [], "cannot connect"),
    ]:
        assert cause in through_ork(options, [*bench, *more]).stderr.splitlines()[-1]


def test_a_program_that_requires_ork_does_not_run_without_it(build, smollm2):
    variables = {"GGML_BACKEND_PATH": str(PLUGIN), "ORK_GGML_BACKEND": "abacus", "ORK_REQUIRE": "1"}
    done = execute([build / "llama-bench", "-m", smollm2, *SHORT], False, **variables)

    assert (done.returncode, done.stdout) == (1, "")
    assert "required by ORK_REQUIRE, but cannot be used: ORK_GGML_BACKEND" in done.stderr
