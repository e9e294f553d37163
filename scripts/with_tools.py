"""Sets up what a job needs inside the checkout, then runs a command with it. Needs only the standard library.

Usage: python scripts/with_tools.py serve|test|lint|shaders COMMAND...
"""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
TOOLS = ROOT / ".tools"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / "python"

# One conda-forge environment each, because their dependencies conflict.
CONDA_PACKAGES = {
    "lavapipe": ["mesa-lavapipe 26.*", "libvulkan-loader"],
    "validation": ["vulkan-validation-layers"],
    "compiler": ["shaderc 2026.2.*", "glslang 16.3.0.*"],
}
CONDA_INSTALL = """
import asyncio, sys, rattler
async def install(folder, *packages):
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=sys.stderr.isatty())
asyncio.run(install(*sys.argv[1:]))
"""
# By package manager: the command that installs the loader and the software driver, and the validation layer's package.
SYSTEM_PACKAGES = {
    "apt-get": ("apt-get install -y libvulkan1 mesa-vulkan-drivers", "vulkan-validationlayers"),
    "dnf": ("dnf install -y vulkan-loader mesa-vulkan-drivers", "vulkan-validation-layers"),
    "pacman": ("pacman -S --noconfirm --needed vulkan-icd-loader vulkan-swrast", "vulkan-validation-layers"),
    "zypper": ("zypper install -y libvulkan1 libvulkan_lvp", "vulkan-validationlayers"),
    "apk": ("apk add vulkan-loader mesa-vulkan-swrast", "vulkan-validation-layers"),
    "brew": ("brew install vulkan-loader molten-vk", "vulkan-validationlayers"),
}
ANY_ADAPTER = "from pumice.gpu.adapters import list_adapters; assert any({} for adapter in list_adapters())"


def say(message: str) -> None:
    print(f"setup: {message}", file=sys.stderr, flush=True)


def succeeds(*command: object, quiet: bool = False) -> bool:
    try:
        return subprocess.run([str(part) for part in command], cwd=ROOT, capture_output=quiet).returncode == 0
    except OSError:
        return False


def install_python_packages(extras: str) -> None:
    """A stamp records each finished install. An install that was cut short may have left anything, so start over."""
    stamp, unfinished = VENV / f"pumice-installed{extras}", VENV / "pumice-installing"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted and not unfinished.exists():
        if succeeds(PYTHON, "-I", "-c", "import pumice, typer", quiet=True):
            return
        unfinished.touch()
    if unfinished.exists() or not succeeds(PYTHON, "-m", "pip", "--version", quiet=True):
        say(f"making {VENV}")
        if not succeeds(sys.executable, "-m", "venv", "--clear", VENV):
            sys.exit("setup: cannot make a virtual environment; on Debian or Ubuntu: sudo apt-get install python3-venv")
    say(f"installing pumice{extras} and its dependencies")
    unfinished.touch()
    if not succeeds(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".{extras}"):
        sys.exit("setup: pip failed; its message is above")
    stamp.write_text(wanted)
    unfinished.unlink()


def install_from_conda_forge(name: str) -> bool:
    folder, wanted = TOOLS / name, repr((CONDA_PACKAGES[name], TOOLS))  # conda environments cannot be moved
    stamp = folder / "pumice-installed"
    if stamp.exists() and stamp.read_text() == wanted:
        return True
    say(f"installing {', '.join(CONDA_PACKAGES[name])} from conda-forge into {folder}")
    shutil.rmtree(folder, ignore_errors=True)
    has_installer = succeeds(PYTHON, "-m", "pip", "install", "--quiet", "py-rattler")
    if not (has_installer and succeeds(PYTHON, "-c", CONDA_INSTALL, folder, *CONDA_PACKAGES[name], quiet=True)):
        say("conda-forge cannot be reached, or lacks these packages for this system")
        return False
    stamp.write_text(wanted)
    return True


def prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def use_lavapipe() -> bool:
    if sys.platform != "linux" or not install_from_conda_forge("lavapipe"):
        return False
    # Only these two libraries go on the search path: the environment's others would shadow the system's.
    libraries = TOOLS / "lavapipe" / "preferred"
    libraries.mkdir(exist_ok=True)
    for name in ("libvulkan.so.1", "libstdc++.so.6"):
        if not (libraries / name).is_symlink():
            (libraries / name).symlink_to(Path("..", "lib", name))
    prepend("LD_LIBRARY_PATH", libraries)
    os.environ["VK_DRIVER_FILES"] = str(next((TOOLS / "lavapipe/share/vulkan/icd.d").glob("lvp_icd*.json")))
    return True


def use_validation_layer() -> bool:
    if not install_from_conda_forge("validation"):
        return False
    # The packaged manifest names its library without a folder, and the loader then skips the layer in silence.
    folder = TOOLS / "validation"
    manifest = json.loads((folder / "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json").read_text())
    manifest["layer"]["library_path"] = str(folder / "lib" / "libVkLayer_khronos_validation.so")
    (folder / "layer.json").write_text(json.dumps(manifest))
    prepend("VK_ADD_LAYER_PATH", folder / "layer.json")
    return True


def install_from_system(validation: bool) -> None:
    """Installs as root. For anyone else, stops with the command if there is no driver yet."""
    manager = next((name for name in SYSTEM_PACKAGES if shutil.which(name)), None)
    advice = "install your GPU's driver from its maker"
    if manager:
        install, layer = SYSTEM_PACKAGES[manager]
        command = [*install.split(), *([layer] if validation else [])]
        advice = f"run: {'' if manager == 'brew' else 'sudo '}{shlex.join(command)}"
        if os.geteuid() == 0:
            say(shlex.join(command))
            if manager == "apt-get":
                succeeds("apt-get", "update", "-qq")
            succeeds(*command)
    if not has_device():
        sys.exit(f"setup: there is no usable Vulkan driver; {advice}")


def has_device() -> bool:
    return succeeds(PYTHON, "-c", ANY_ADAPTER.format("not adapter.obstacle"), quiet=True)


def keeps_own_driver() -> bool:
    """An old lavapipe is ten times slower than a recent one, so the system's stays only beside a GPU or if named."""
    lists_gpu = succeeds(PYTHON, "-c", ANY_ADAPTER.format("adapter.facts.device_type != 'software'"), quiet=True)
    return (lists_gpu or "VK_DRIVER_FILES" in os.environ) and has_device()


def main(job: str, *command: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("setup: pumice needs Python 3.11 or newer; name one, as in: make serve PYTHON=python3.12")
    install_python_packages("[test]" if job in ("test", "lint") else "")
    if job == "serve" and not keeps_own_driver():
        say("no Vulkan driver offers a usable GPU, so Mesa's software driver will run the model on the CPU")
        if not (use_lavapipe() and has_device()):
            os.environ.pop("VK_DRIVER_FILES", None)
            if not has_device():
                install_from_system(validation=False)
    elif job == "test":
        if not (use_lavapipe() and use_validation_layer()):
            install_from_system(validation=True)
        os.environ.setdefault("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
    elif job == "shaders":
        if not install_from_conda_forge("compiler"):
            sys.exit("setup: put glslc 2026.2 on the PATH and run: python -m pumice.kernels.build")
        prepend("PATH", TOOLS / "compiler" / "bin")
    prepend("PATH", PROGRAMS)
    if os.name == "nt":  # has no exec
        sys.exit(subprocess.call([PROGRAMS / command[0], *command[1:]]))
    os.execvp(command[0], command)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
