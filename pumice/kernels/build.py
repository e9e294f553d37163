"""Compiles the GLSL whose SPIR-V is stale: `python -m pumice.kernels.build`. With `--check`, only lists it."""

import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

from pumice.kernels.binaries import SPIRV_DIR, builds
from pumice.kernels.catalogue import KERNELS

GLSL_DIR = Path(__file__).parent / "glsl"
MANIFEST = SPIRV_DIR / "sources.json"
# No optimiser: drivers inline and unroll once the constants are known, and the host finds arguments by their names.
FLAGS = ("--target-env=vulkan1.2",)


def compile_glsl(source: str, defines: tuple[str, ...]) -> bytes:
    target = "vulkan1.3" if "WORKGROUP_SCOPE" in defines else "vulkan1.2"  # coopmat2 needs SPIR-V 1.6
    command = ["glslc", *FLAGS, f"--target-env={target}", *(f"-D{define}" for define in defines), source, "-o", "-"]
    spirv = subprocess.run(command, cwd=GLSL_DIR, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["spirv-val", "--target-env", target, "-"], input=spirv, check=True)
    return spirv


def _with_includes(source: str) -> str:
    text = (GLSL_DIR / source).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"', lambda match: _with_includes(match[1]), text, flags=re.MULTILINE)


def _digest(source: str, defines: tuple[str, ...], binary: Path) -> str:
    spirv = binary.read_bytes() if binary.exists() else b""
    return hashlib.sha256(repr((FLAGS, defines, _with_includes(source))).encode() + spirv).hexdigest()[:16]


def main(check_only: bool) -> int:
    recorded = json.loads(MANIFEST.read_text()) if MANIFEST.exists() else {}
    wanted = {name: (each.source, defines) for each in KERNELS.values() for name, defines in builds(each).items()}
    paths = {name: SPIRV_DIR / f"{name}.spv" for name in wanted}
    stale = [name for name in wanted if recorded.get(name) != _digest(*wanted[name], paths[name])]
    orphans = set(SPIRV_DIR.glob("*.spv")) - set(paths.values())
    if check_only:
        for name in (*stale, *(orphan.stem for orphan in orphans)):
            print(f"{name}.spv is stale: run `make shaders`")
        return int(bool(stale or orphans))
    for orphan in orphans:
        orphan.unlink()
    failed = False
    for name in stale:
        try:
            paths[name].write_bytes(compile_glsl(*wanted[name]))
            recorded[name] = _digest(*wanted[name], paths[name])
        except subprocess.CalledProcessError:
            failed = True
    MANIFEST.write_text(json.dumps({name: recorded.get(name) for name in sorted(wanted)}, indent=1) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main("--check" in sys.argv))
