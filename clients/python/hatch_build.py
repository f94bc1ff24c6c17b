"""Puts Ork's programs and libraries into the wheel, and the Rust workspace into the sdist.

A wheel takes them from the folder that ORK_BINARIES names, or else from cargo. With neither it
holds only Python, and is built only where Ork's own package is installed to supply the rest.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

HERE = Path(__file__).resolve().parent
IS_CHECKOUT = (HERE.parent / "c/ork.pc.in").exists()
WORKSPACE = HERE.parents[1] if IS_CHECKOUT else HERE / "workspace"
PROGRAMS = {"ork-client": "_ork_programs:client", "ork-daemon": "_ork_programs:daemon"}
LICENCES = ["LICENSE-MIT", "LICENSE-APACHE", "crates/tensor/code-books/LICENSE"]
# By an ELF header's `e_machine`.
MACHINES = {62: "x86_64", 183: "aarch64"}


class Scripts(MetadataHookInterface):
    """A wheel without the programs must not hide those of Ork's package."""

    def update(self, metadata: dict[str, Any]) -> None:
        metadata["scripts"] = PROGRAMS if has_binaries() else {}


class Contents(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            if not WORKSPACE.exists():
                raise SystemExit("an sdist needs the Rust workspace: build it in a checkout of Ork")
            if IS_CHECKOUT:
                # A copy, since the workspace holds this folder, and hatch takes each file once.
                self._copy = TemporaryDirectory()
                copy_checkout(Path(self._copy.name))
                build_data["force_include"][self._copy.name] = "workspace"
        elif not has_binaries():
            require_installed_library()
            self.app.display_warning(f"{why_cargo_cannot_build()}: using the installed Ork")
        elif version == "editable":
            for binary in binaries():
                link = HERE / "src/ork" / binary.name
                link.unlink(missing_ok=True)
                link.symlink_to(binary)
        else:
            files = binaries()
            build_data["force_include"] |= {str(file): f"ork/{file.name}" for file in files}
            build_data["extra_metadata"] |= {str(WORKSPACE / name): name for name in LICENCES}
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{platform_tag(files)}"


def copy_checkout(folder: Path) -> None:
    for name in output("git", "ls-files", "-z").rstrip("\0").split("\0"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(WORKSPACE / name, folder / name)


def has_binaries() -> bool:
    return bool(os.environ.get("ORK_BINARIES")) or why_cargo_cannot_build() is None


@cache
def why_cargo_cannot_build() -> str | None:
    manifest = WORKSPACE / "Cargo.toml"
    if not manifest.exists():
        return "the Rust workspace is missing (pip before 21.3 copies this folder without it)"
    needed = re.findall(r'^rust-version = "(\d+)\.(\d+)', manifest.read_text(), re.MULTILINE)[0]
    try:
        found = re.findall(r"(\d+)\.(\d+)", output("cargo", "--version"))[0]
    except (OSError, subprocess.CalledProcessError):
        return "cargo is not installed"
    if tuple(map(int, found)) < tuple(map(int, needed)):
        return f"cargo is {'.'.join(found)}, and Ork needs {'.'.join(needed)}"
    return None


def require_installed_library() -> None:
    try:
        ctypes.CDLL("libork.so.0")["ork_connect_as"]
    except (OSError, AttributeError) as error:
        raise SystemExit(
            f"Ork cannot be built, since {why_cargo_cannot_build()}, and this release of it is not "
            f"installed ({error}). Install Ork's package, or Rust from https://rustup.rs"
        ) from None


def binaries() -> list[Path]:
    if folder := os.environ.get("ORK_BINARIES"):
        release = Path(folder).resolve()
        files = [*(release / program for program in PROGRAMS), *release.glob("*.so")]
    else:
        files = build_with_cargo()
    if missing := {*PROGRAMS, "libork.so"} - {file.name for file in files if file.exists()}:
        raise SystemExit(f"{folder or 'the build'} has no {', '.join(sorted(missing))}")
    return files


def build_with_cargo() -> list[Path]:
    """Every program and shared library of the workspace's default build."""
    command = "cargo build --release --locked --message-format=json-render-diagnostics"
    return [
        Path(name)
        for message in map(json.loads, output(*command.split()).splitlines())
        if message["reason"] == "compiler-artifact" and message["package_id"].startswith("path+")
        if {"bin", "cdylib"} & set(message["target"]["kind"])
        for name in message["filenames"]
        if name.endswith(".so") or name == message["executable"]
    ]


def platform_tag(files: list[Path]) -> str:
    """Names the machine and the newest glibc that the files need, wherever they were built."""
    contents = [file.read_bytes() for file in files]
    machine = MACHINES[int.from_bytes(contents[0][18:20], "little")]
    glibc = max(int(minor) for data in contents for minor in re.findall(rb"GLIBC_2\.(\d+)", data))
    return f"manylinux_2_{glibc}_{machine}"


def output(*command: str) -> str:
    return subprocess.check_output(command, cwd=WORKSPACE, text=True)
