"""Python imports this as it starts under `ork-client run`.

It waits for ONNX Runtime to be imported, and then has its sessions use Ork. Until then it loads no
other module. It may meet any Python 3, so it uses no recent syntax.
"""

import os
import sys

FOLDER = os.path.dirname(__file__)


class Watcher:
    """A finder of modules that finds ONNX Runtime as usual, and takes part in loading it."""

    # Another finder may ask all the rest too, as this one's twin does under a second `run`.
    is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "object | None":
        if name != "onnxruntime" or self.is_asking:
            return None
        finders = (it for it in sys.meta_path if hasattr(it, "find_spec"))
        self.is_asking = True
        try:
            spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        finally:
            self.is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = Loader(spec.loader)  # type: ignore[assignment]
        return spec


class Loader:
    """Stands in for ONNX Runtime's loader until the module has been executed."""

    def __init__(self, inner: object) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> object:
        return getattr(self.inner, name)

    def exec_module(self, module: object) -> None:
        module.__spec__.loader = module.__loader__ = self.inner  # type: ignore[attr-defined]
        self.inner.exec_module(module)  # type: ignore[attr-defined]
        try:
            source = os.path.join(FOLDER, "ork_onnxruntime.py")
            with open(source, encoding="utf-8") as file:
                names = {"__name__": "ork_onnxruntime", "__file__": source}
                exec(compile(file.read(), source, "exec"), names)
            names["install"]()  # type: ignore[operator]
        except Exception as error:
            sys.stderr.write("ork: not in use: " + str(error) + "\n")


def run_the_hidden_module() -> None:
    """Imports the `sitecustomize` that Python would have found without this one."""
    sys.path[:] = [folder for folder in sys.path if folder != FOLDER]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.meta_path.insert(0, Watcher())  # type: ignore[arg-type]
run_the_hidden_module()
