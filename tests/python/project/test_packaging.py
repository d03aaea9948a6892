"""What the shared libraries export, and what a build says when the system lacks something."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch_weft
from support import BUILD, ROOT, output_of

PACKAGE = Path(torch_weft.__file__).parent
HEADERS = {
    "EIGEN_INCLUDE_DIR": "libeigen3-dev",
    "HIGHWAY_INCLUDE_DIR": "libhwy-dev",
    "JSON_INCLUDE_DIR": "nlohmann-json3-dev",
}


def symbols(library, which):
    return {line.split()[-1] for line in output_of(["nm", "--dynamic", which, library]).splitlines()}


def test_the_cpp_library_has_a_versioned_name():
    major, minor, _ = torch_weft.__version__.split(".")
    assert f"soname: [libweft.so.{major}.{minor}]" in output_of(["readelf", "--dynamic", BUILD / "src/libweft.so"])


def test_the_cpp_library_exports_only_the_public_api():
    exported = symbols(BUILD / "src/libweft.so", "--defined-only")
    assert len(exported) > 100
    assert [name for name in exported if not re.match(r"_Z(T[ISV])?NK?4weft(2v1|5Error)", name)] == []


def test_the_packages_engine_exports_besides_only_what_the_package_uses(device):
    shim = torch_weft._device.shim.load()
    used = " ".join(name for user in (shim, *PACKAGE.glob("_native*.so")) for name in symbols(user, "--undefined-only"))
    listed = (ROOT / "python/bindings/engine_exports.txt").read_text().splitlines()[1:]
    mangled = {name: "4weft" + "".join(f"{len(word)}{word}" for word in name.split("::")) for name in listed}
    assert [name for name in listed if mangled[name] not in used] == []
    exported = symbols(PACKAGE / "libweft_private.so", "--defined-only")
    exported -= symbols(BUILD / "src/libweft.so", "--defined-only")
    assert [name for name in exported if not any(prefix in name for prefix in mangled.values())] == []


@pytest.mark.parametrize("python", [sys.executable, "/usr/bin/python3"], ids=["ours", "the system's"])
def test_the_wheels_compiler_needs_no_python_header_from_the_host(tmp_path, python):
    if not shutil.which(python):
        pytest.skip(f"there is no {python}")
    output_of([ROOT / "scripts/python-headers.sh", python, tmp_path])
    if python != sys.executable and not (tmp_path / "Python.h").exists():
        pytest.skip(f"{python} has no headers")
    read = output_of(["c++", "-M", f"-I{tmp_path}", "-xc++", tmp_path / "Python.h"]).split()
    assert {Path(name).parent for name in read if name.endswith("/pyconfig.h")} == {tmp_path}


def first_error(folder, *options, **settings):
    command = [shutil.which("cmake"), "-S", ROOT, "-B", folder / "build", "-GNinja", *options]
    command.append(f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}")
    done = subprocess.run(command, env={**os.environ, **settings}, capture_output=True, text=True)
    assert done.returncode != 0
    assert done.stderr.count("CMake Error") == 1
    return " ".join(done.stderr.split())


@pytest.mark.parametrize("variable", HEADERS)
def test_a_missing_library_is_named(tmp_path, variable):
    assert f"sudo apt install {HEADERS[variable]} Call Stack" in first_error(tmp_path, f"-D{variable}={tmp_path}")


def test_one_error_names_every_missing_package(tmp_path):
    options = [f"-D{variable}={tmp_path}" for variable in (*HEADERS, "Python_INCLUDE_DIR")]
    error = first_error(
        tmp_path, "-DWEFT_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}", *options, CXX=str(tmp_path / "none")
    )
    assert "sudo apt install g++ libeigen3-dev libhwy-dev nlohmann-json3-dev python3-dev" in error
