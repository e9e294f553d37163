"""Compiles a model's pipelines for each AMD profile with RADV, and fails if any spills registers. Needs no AMD GPU.

    VK_DRIVER_FILES=/usr/share/vulkan/icd.d/radeon_icd.x86_64.json python scripts/amd_registers.py [PROFILE ...]

It needs Mesa 24.3 to 25.x, whose RADV compiles for an absent GPU. Nothing is executed.
"""

import argparse
import os
import subprocess
import sys
from collections import defaultdict

from pumice.bench.shapes import SHAPES
from pumice.bench.synthetic import synthetic_checkpoint
from pumice.cli.kernel_options import step_launches
from pumice.dispatcher.launch import Planner, Variant
from pumice.gpu.adapters import list_adapters
from pumice.gpu.device import Gpu
from pumice.heuristics import load_overrides, load_profile
from pumice.heuristics.report import op_label
from pumice.kernels.binaries import load_binary
from pumice.models.forward import plan_model
from pumice.models.tracing import recorded_widths

FAMILIES = {
    "rx-470": "polaris10",
    "rx-6800": "navi21",
    "rx-7900-xtx": "navi31",
    "strix-halo": "gfx1151",
    "rx-9070": "gfx1201",
}


def variants(profile: str, options: argparse.Namespace) -> list[Variant]:
    facts = load_profile(profile)
    planner = Planner(facts, load_overrides(facts, rule_files=options.rules))
    model = plan_model(synthetic_checkpoint(SHAPES[options.shape], options.mix))
    launches = [each for width in options.widths for each in step_launches(model, planner, width, options.cache)]
    return list({each.variant.key: each.variant for each in launches}.values())


def count_spills(profile: str, options: argparse.Namespace) -> int:
    gpu, spills = Gpu(list_adapters()[0]), 0
    registers: dict[str, list[float]] = defaultdict(list)
    for variant in variants(profile, options):
        constants, name = variant.constants, variant.kernel.name
        pipeline = gpu.pipelines.build(load_binary(variant.key[0]), constants, constants["subgroup_size"], stats=True)
        figures = gpu.pipelines.statistics(pipeline)
        registers[name].append(figures["VGPRs"])
        # Scalar registers spill to vector ones, which is cheap. Scratch is memory.
        spilt = bool(figures["Spilled VGPRs"] or figures["Scratch size"])
        spills += spilt
        if spilt or options.verbose:
            shown = {key: figures[key] for key in ("VGPRs", "Spilled VGPRs", "Scratch size", "Code size")}
            print(f"  {name} {op_label(variant.op)} {dict(variant.chosen)}: {shown}", flush=True)
    for name, counts in registers.items():
        print(f"  {name:<22}{len(counts):>4} pipelines, {min(counts)} to {max(counts)} VGPRs")
    print(f"{profile}: {spills} of {sum(map(len, registers.values()))} pipelines spill", flush=True)
    return spills


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profiles", nargs="*", default=list(FAMILIES))
    parser.add_argument("--shape", default="llama-8b", choices=SHAPES)
    parser.add_argument("--mix", default="Q4_K_M")
    parser.add_argument("--cache", default="f16")
    parser.add_argument("--widths", type=int, nargs="+", default=recorded_widths(512))
    parser.add_argument("--rules", action="append", default=[])
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        return int(count_spills(options.only, options) > 0)
    # The driver reads its family once, so each needs a process.
    runs = [
        subprocess.run(
            [sys.executable, sys.argv[0], "--only", profile, *sys.argv[1:]],
            env={**os.environ, "RADV_FORCE_FAMILY": FAMILIES[profile], "MESA_SHADER_CACHE_DISABLE": "true"},
            check=False,
        )
        for profile in options.profiles
    ]
    return int(any(run.returncode for run in runs))


if __name__ == "__main__":
    sys.exit(main())
