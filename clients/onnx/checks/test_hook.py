"""What `ork-client run` does to a Python program, and the explicit way."""

import sys

import pytest

import support
from builder import Builder
from harness import CLIENT, Daemon, announcements, execute, through_ork

PRELUDE = """
import sys, numpy, onnxruntime as ort
model, CPU = sys.argv[1], ["CPUExecutionProvider"]
def use(session):
    x = numpy.ones((3, 40), "f")
    assert numpy.allclose(session.run(None, {"x": x})[0], 40)
    print(session.get_providers()[0])
"""
ORK, CPU = "OrkExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def model(tmp_path):
    b = Builder()
    path = tmp_path / "model.onnx"
    path.write_bytes(b.model(b("MatMul", b.input("x", ["rows", 40]), [[1.0] * 8] * 40)))
    return path


@pytest.fixture
def run(bench, model):
    def run_script(script, prelude=PRELUDE, **variables):
        program = [sys.executable, "-W", "error", "-c", prelude + script, model]
        return through_ork([*bench.daemon.options, "--backend", "cpu"], program, **variables)

    return run_script


def test_every_way_to_ask_for_the_cpu_gets_ork(run):
    outcome = run("""
options = ort.SessionOptions()
use(ort.InferenceSession(model))
use(ort.InferenceSession(model, options, CPU, [{}]))
use(ort.InferenceSession(path_or_bytes=model, sess_options=options, providers=[(CPU[0], {})]))
use(ort.InferenceSession(model, providers=ort.get_available_providers()))
class Own(ort.InferenceSession): pass
session = Own(model, providers=["CUDAExecutionProvider", *CPU])
session.set_providers(CPU)
use(session)
""")

    assert outcome.stdout.split() == [ORK] * 5
    assert (outcome.products, outcome.messages) == (5, [])


def test_an_available_accelerator_is_kept(run):
    outcome = run("""
ort.get_available_providers = lambda: ["OtherExecutionProvider", *CPU]
import warnings; warnings.simplefilter("ignore")
use(ort.InferenceSession(model, providers=["OtherExecutionProvider", *CPU]))
""")

    assert outcome.stdout.split()[-1] == CPU
    assert outcome.products == 0


def test_a_session_that_saves_its_model_runs_without_ork(run):
    outcome = run("""
options = ort.SessionOptions()
use(ort.InferenceSession(model, options))
options.optimized_model_filepath = model + ".saved.onnx"
use(ort.InferenceSession(model, options))
session = ort.InferenceSession(model + ".saved.onnx")
use(session)
use(ort.InferenceSession(model, options, session.get_providers()))
""")

    assert outcome.stdout.split() == [ORK, CPU, ORK, CPU]
    [message] = outcome.messages
    assert "saves its optimised model" in message


def test_options_that_suit_the_cpu_provider_never_fail(run):
    outcome = run("""
options = ort.SessionOptions()
options.intra_op_num_threads = -1
use(ort.InferenceSession(model, options))
try:
    ort.InferenceSession(model + ".absent")
except Exception as error:
    print(type(error).__name__, error.__context__)
options.add_session_config_entry("ep.context_enable", "1")
use(ort.InferenceSession(model, options))
""")

    assert outcome.stdout.split() == [ORK, "NoSuchFile", "None", CPU]
    [message] = outcome.messages
    assert message.startswith("ork: not in use:")


def test_a_child_may_close_its_descriptors_and_use_their_numbers(run):
    outcome = run("""
import os
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession(model, options)
use(session)
sys.stdout.flush()
if os.fork() == 0:
    os.closerange(3, 64)
    files = [os.open(f"{model}.{it}", os.O_RDWR | os.O_CREAT) for it in range(3, 64)]
    use(session)
    print(all(os.write(it, b"x") and os.pread(it, 9, 0) == b"x" for it in files), flush=True)
    os._exit(0)
os.wait()
""")

    assert (outcome.stdout.split(), outcome.products) == ([ORK, ORK, "True"], 2)


def test_one_run_inside_another_and_only_the_user_may_change_the_hook(bench, model):
    script = """
import os
use(ort.InferenceSession(model))
print(*(oct(os.stat(it).st_mode)[-3:] for it in os.environ["PYTHONPATH"].split(":")[:2]))
"""
    options = [*bench.daemon.options, "--backend", "cpu"]
    inner = [CLIENT, "run", *options, "--", sys.executable, "-c", PRELUDE + script, model]

    assert through_ork(options, inner).stdout.split() == [ORK, "700", "700"]


def test_an_old_onnx_runtime_gets_one_line(run):
    outcome = run("""
ort.__version__ = "1.22.1"
use(ort.InferenceSession(model))
use(ort.InferenceSession(model))
""")

    assert outcome.stdout.split() == [CPU, CPU]
    assert outcome.messages == ["ork: not in use: it needs ONNX Runtime 1.23 or later, not 1.22.1"]


def test_kept_graphs_make_room_for_a_new_one(model, tmp_path):
    script = """
session = ort.InferenceSession(model)
for rows in range(1, 9):
    assert (session.run(None, {"x": numpy.ones((rows, 40), "f")})[0] == 40).all()
"""
    program = [sys.executable, "-c", PRELUDE + script, model]

    with Daemon(tmp_path, "limits.per_user.graph_nodes = 5\nvulkan.enabled = false") as small:
        outcome = through_ork([*small.options, "--backend", "cpu"], program)

    assert (outcome.products, outcome.messages) == (8, [])


def test_other_programs_see_their_own_sitecustomize_and_no_more_modules(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    script = "import sys; print(sys.modules['sitecustomize'], sys.path, sorted(sys.modules))"

    outcome = run(script, prelude="", PYTHONPATH=str(tmp_path))

    assert outcome.stdout.startswith("own\n")
    alone = execute([sys.executable, "-W", "error", "-c", script], PYTHONPATH=str(tmp_path))
    assert outcome.stdout == alone.stdout


def test_the_module_finds_the_library_beside_itself(daemon, model, tmp_path):
    package = tmp_path / "ork"
    package.mkdir()
    (package / "onnxruntime.py").write_bytes(support.MODULE.read_bytes())
    (package / support.LIBRARY).symlink_to(support.PLUGIN)
    script = f"""
sys.path.insert(0, {str(tmp_path)!r})
import ork.onnxruntime
use(ork.onnxruntime.session(model, backend="cpu"))
use(ort.InferenceSession(model))
"""
    variables = {"ORK_SOCKET": str(daemon.socket), "ORK_ONNX_PLUGIN": ""}

    done = execute([sys.executable, "-c", PRELUDE + script, model], True, **variables)

    assert (done.stdout.split(), daemon.products()) == ([ORK, CPU], 1)
    assert done.stderr.splitlines() == announcements(done.stderr)


def test_a_wrong_setting_is_named(model):
    with pytest.raises(ValueError, match="backend is 'tpu'"):
        support.ork_session(model, backend="tpu")
