"""Takes this checkout to a GPU machine that has only a driver and Python, and no network.

Here:   python scripts/remote.py pack BUNDLE --peer llama.tar.xz
There:  python3 BUNDLE/remote.py run
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
TEST_PACKAGES = ["httpx", "hypothesis", "matplotlib", "openai", "pytest"]
GPU_TESTS = "tests/test_environment.py tests/kernels tests/dispatcher tests/engine"
PLATFORMS = ["manylinux1_x86_64", "manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36))]


def project_name(text: str) -> str:
    return re.sub(r"[-_.]+", "-", text).lower()


def pack(options: argparse.Namespace) -> None:
    bundle, root = options.bundle, HERE.parent
    if bundle.exists() and any(bundle.iterdir()) and not (bundle / "remote.py").exists():
        sys.exit(f"{bundle} holds other files; name a new folder")
    bundle.mkdir(parents=True, exist_ok=True)
    shutil.copy(__file__, bundle)
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=root, text=True)
    with tarfile.open(bundle / "source.tar.gz", "w:gz") as archive:
        for name in listed.split("\0"):
            if (root / name).is_file() and not (root / name).is_relative_to(bundle.resolve()):
                archive.add(root / name, name)
    if options.peer:
        shutil.copy(options.peer, bundle / "peer.tar")
    (bundle / "libraries").mkdir(exist_ok=True)
    loaders = [root / ".tools/lavapipe/lib/libvulkan.so.1", Path("/usr/lib/x86_64-linux-gnu/libvulkan.so.1")]
    for library in options.libraries or [path for path in loaders if path.exists()][:1]:
        shutil.copy(library, bundle / "libraries")
    if not options.keep_wheels:
        pack_wheels(root, bundle / "wheels", options.python, options.have)
    size = sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())
    print(f"Packed {size / 2**20:.1f} MiB. Copy {bundle} over, and run: python3 {bundle.name}/remote.py run")


def pack_wheels(root: Path, folder: Path, python: str, have: Path | None) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    needs = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"] + TEST_PACKAGES
    target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, *target, *needs], check=True)
    present = {project_name(name) for name in re.findall(r"^[\w.-]+", have.read_text(), re.M)} if have else set()
    for wheel in folder.iterdir():
        if project_name(wheel.name.partition("-")[0]) in present:
            wheel.unlink()


def unpack(work: Path) -> None:
    """Changes nothing outside `work`, and this process's environment."""
    for name in ("source", "site", "libraries", "peer"):
        shutil.rmtree(work / name, ignore_errors=True)
        (work / name).mkdir(parents=True)
    subprocess.run(["tar", "-xf", HERE / "source.tar.gz", "-C", work / "source"], check=True)
    if (HERE / "peer.tar").exists():
        subprocess.run(["tar", "-xf", HERE / "peer.tar", "-C", work / "peer"], check=True)
    if wheels := list(HERE.glob("wheels/*.whl")):
        install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", work / "site"]
        subprocess.run([sys.executable, *install, *wheels], check=True)
    for library in HERE.glob("libraries/*"):
        if library.suffix == ".deb":
            subprocess.run(["dpkg", "-x", library, work / "libraries"], check=True)
        else:
            shutil.copy(library, work / "libraries")
    libraries = sorted({str(file.parent) for file in (work / "libraries").rglob("*.so*")})
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [*libraries, os.environ.get("LD_LIBRARY_PATH")]))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(work / "source"), str(work / "site")])
    os.environ["PYTHONUNBUFFERED"] = "1"


def run(options: argparse.Namespace) -> None:
    work, out = (
        Path(options.work / "pumice-remote" if options.work else tempfile.mkdtemp()).resolve(),
        options.out.resolve(),
    )
    out.mkdir(parents=True, exist_ok=True)
    failed = []

    def python(*arguments: object) -> bool:
        command = [str(argument) for argument in arguments]
        print(f"\n$ python {shlex.join(command)}", flush=True)
        if status := subprocess.call([sys.executable, *command], cwd=work / "source"):
            failed.append(shlex.join(command))
        return not status

    try:
        unpack(work)
        if tests := shlex.split(options.tests):
            python("-m", "pytest", "-q", "-m", "not hub", *tests)
        peer = next((work / "peer").rglob("llama-bench"), None)
        for model in options.models:
            shape, _, mix = model.partition(":")
            path = Path(model).resolve() if Path(model).exists() else work / f"{shape}-{mix}.gguf"
            if not (path.exists() or python("-m", "pumice", "bench", "synth", shape, mix, path)):
                continue
            bench = ["compare", "--peer", peer.parent, "--out", out / path.stem] if peer else []
            python("-m", "pumice", "bench", *bench, "-m", path, *shlex.split(options.flags))
    finally:
        if not options.work:
            shutil.rmtree(work)
    sys.exit("\n".join(f"failed: python {command}" for command in failed) or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    packing = commands.add_parser("pack", help="make the bundle, on a machine with a network")
    packing.set_defaults(action=pack)
    packing.add_argument("bundle", type=Path, help="the folder to make")
    packing.add_argument("--peer", type=Path, help="a tar archive of a Vulkan build of llama.cpp")
    packing.add_argument("--python", default="3.12", help="the other machine's version (%(default)s)")
    packing.add_argument("--have", type=Path, help="packages to leave out, one a line, as from `pip freeze` there")
    packing.add_argument("--libraries", type=Path, nargs="+", help=".so or .deb files (default: the Vulkan loader)")
    packing.add_argument("--keep-wheels", action="store_true", help="keep those that the bundle has")
    running = commands.add_parser("run", help="run the GPU tests and the benchmarks, from inside the bundle")
    running.set_defaults(action=run)
    running.add_argument("--tests", default=GPU_TESTS, help="pytest's arguments, or '' for no tests")
    running.add_argument("--models", nargs="*", default=["llama-8b:Q4_K_M"], help="GGUF files, or SHAPE:MIX")
    running.add_argument("--flags", default="", help="for the benchmark, as in --flags='--rows engine'")
    running.add_argument("--out", type=Path, default=Path("results"), help="the folder for JSON and plots")
    running.add_argument("--work", type=Path, help="unpack under this folder, and keep the models for the next run")
    options = parser.parse_args()
    try:
        options.action(options)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error)[:300])


if __name__ == "__main__":
    main()
