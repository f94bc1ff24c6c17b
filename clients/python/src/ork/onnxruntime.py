"""Runs ONNX Runtime's sessions on Ork.

    session = ork.onnxruntime.session("model.onnx")
    outputs = session.run(None, inputs)

`ork-client run` carries a copy of this file for scripts that know nothing of Ork. So it imports
nothing else of the package.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

PROVIDER = "OrkExecutionProvider"

_CPU = "CPUExecutionProvider"
_OLDEST_VERSION = (1, 23)
# Most builds list Azure's provider as available, though it computes no node of an ordinary model.
_ON_THE_CPU = {_CPU, "AzureExecutionProvider", PROVIDER}
# Session options cannot be copied, or asked which providers they have. This entry says so instead.
_MARK = "ork.added"

_registering = threading.Lock()
_said: set[str] = set()


class _UnusableError(Exception):
    """The reason for which a session runs without Ork."""


def session(
    model: str | bytes | os.PathLike[str], options: Any = None, **provider_options: str
) -> Any:
    """An `onnxruntime.InferenceSession` that uses Ork. The options are those of `add_to`."""
    runtime = _runtime()
    options = options or runtime.SessionOptions()
    create = functools.partial(runtime.InferenceSession, model, options)
    return _create(create, options, **provider_options)


def add_to(
    options: Any,
    *,
    backend: str | None = None,
    precision: str | None = None,
    claim: str | None = None,
) -> bool:
    """Adds Ork to an `onnxruntime.SessionOptions`, or says why not and returns False.

    Give the session no `providers`, since those would take Ork's place. Options that have Ork
    already keep the settings with which they got it.
    """
    settings = {
        "backend": _one_of("backend", backend, ("auto", "npu", "vulkan", "cpu")),
        "precision": _one_of("precision", precision, ("auto", "high")),
        "claim": _one_of("claim", claim, ("auto", "all")),
        "threads": str(options.intra_op_num_threads),
    }
    given = {name: value for name, value in settings.items() if value}
    try:
        if options.optimized_model_filepath:
            raise _UnusableError("the session saves its optimised model, which cannot hold Ork")
        if not _has_ork(options):
            _register()
            options.add_provider_for_devices(_devices(PROVIDER), given)
            # ONNX Runtime would add this by itself, but then warn that it has some of the nodes.
            options.add_provider_for_devices(_devices(_CPU), {})
            options.add_session_config_entry(_MARK, "1")
    except _UnusableError as reason:
        _give_up(str(reason))
        return False
    return True


def install() -> None:
    """Makes every later `InferenceSession` that would run on the CPU use Ork."""
    runtime = _runtime()
    sessions = runtime.InferenceSession
    if hasattr(sessions.__init__, "uses_ork"):
        return
    create, set_providers = sessions.__init__, sessions.set_providers

    @functools.wraps(create)
    def create_with_ork(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        **others: Any,
    ) -> None:
        options = sess_options or runtime.SessionOptions()
        if _is_for_the_cpu(options, providers):
            _create(functools.partial(create, self, path_or_bytes, options, **others), options)
        else:
            with _overriding(options):
                create(self, path_or_bytes, sess_options, providers, provider_options, **others)

    @functools.wraps(set_providers)
    def set_providers_with_ork(
        self: Any, providers: Sequence[Any] | None = None, provider_options: Any = None
    ) -> None:
        if PROVIDER not in self.get_providers():
            set_providers(self, providers, provider_options)
        elif _names_an_accelerator(providers):
            with _overriding(self.get_session_options()):
                set_providers(self, providers, provider_options)

    create_with_ork.uses_ork = True  # type: ignore[attr-defined]
    sessions.__init__, sessions.set_providers = create_with_ork, set_providers_with_ork


def get_library_path() -> str:
    """The plug-in's file, for `onnxruntime.register_execution_provider_library`."""
    named = os.environ.get("ORK_ONNX_PLUGIN")
    folders = [Path(__file__).parent, Path("/usr/lib/ork"), Path("/usr/local/lib/ork")]
    found = (path for folder in folders for path in sorted(folder.glob("libonnxruntime_ork*.so")))
    path = named or next(found, None)
    if path is None:
        raise FileNotFoundError(f"libonnxruntime_ork.so is not in {', '.join(map(str, folders))}")
    return str(path)


def _runtime() -> Any:
    return importlib.import_module("onnxruntime")


def _create(create: Callable[..., Any], options: Any, **settings: str) -> Any:
    """Makes a session with Ork, or else on the CPU provider alone.

    Some options suit no plug-in, such as `ep.context_enable`, and only an attempt shows them all.
    A fault of the model's own is raised by the second attempt, and is not blamed on Ork.
    """
    refusal = None
    if add_to(options, **settings):
        try:
            return create()
        except Exception as error:  # ONNX Runtime's errors have no narrower class in common.
            refusal = str(error).strip()
    with _overriding(options):
        result = create(providers=[_CPU])
    if refusal is not None:
        _give_up(refusal)
    return result


def _register() -> None:
    """Registers the plug-in, unless that has been done."""
    runtime = _runtime()
    if tuple(int(part) for part in runtime.__version__.split(".")[:2]) < _OLDEST_VERSION:
        raise _UnusableError(f"it needs ONNX Runtime 1.23 or later, not {runtime.__version__}")
    with _registering:
        try:
            if not _devices(PROVIDER):
                runtime.register_execution_provider_library(PROVIDER, get_library_path())
        except Exception as error:  # ONNX Runtime's errors have no narrower class in common.
            raise _UnusableError(str(error).strip()) from error
    if not _devices(PROVIDER):
        raise _UnusableError("ONNX Runtime lists no CPU for it to attach to")


def _devices(provider: str) -> list[Any]:
    return [device for device in _runtime().get_ep_devices() if device.ep_name == provider][:1]


def _one_of(name: str, value: str | None, choices: Sequence[str]) -> str | None:
    if value is not None and value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
    return value


def _has_ork(options: Any) -> bool:
    try:
        return bool(options.get_session_config_entry(_MARK))
    except RuntimeError:
        return False


def _is_for_the_cpu(options: Any, providers: Sequence[Any] | None) -> bool:
    has_another_plugin = getattr(options, "has_providers", bool)() and not _has_ork(options)
    return not has_another_plugin and not _names_an_accelerator(providers)


def _names_an_accelerator(providers: Sequence[Any] | None) -> bool:
    names = {name if isinstance(name, str) else name[0] for name in providers or ()}
    return bool((names - _ON_THE_CPU) & set(_runtime().get_available_providers()))


@contextlib.contextmanager
def _overriding(options: Any) -> Iterator[None]:
    """ONNX Runtime warns when `providers` replace Ork in the options, which is intended here."""
    if not _has_ork(options):
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Specified 'providers'")
        yield


def _give_up(reason: str) -> None:
    """Says why a session runs without Ork, to the user and to `ork-client run`."""
    with contextlib.suppress(KeyError, OSError), open(os.environ["ORK_TALLY"], "ab") as tally:
        tally.write(f"1 unused {' '.join(reason.split())}\n".encode(errors="replace"))
    if os.environ.get("ORK_REQUIRE") in ("1", "true"):
        raise RuntimeError(f"Ork is required by ORK_REQUIRE, but cannot be used: {reason}")
    if reason not in _said and sys.stderr is not None:
        _said.add(reason)
        print(f"ork: not in use: {reason}", file=sys.stderr)
