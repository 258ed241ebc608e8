"""lmc plan: a run's parameters, FLOPs and memory per device, without data or weights."""

import argparse
import dataclasses
import json
import math
import os
from typing import TYPE_CHECKING

from lmc.cli.arguments import parse_run
from lmc.cli.process import claim_gpu_memory
from lmc.errors import UserError

if TYPE_CHECKING:
    from lmc.training.plan import Plan, Verdict

# libtpu must neither take this machine's chips nor ask a cloud what machine this is. It prints errors unless the last
# two have values, which do not affect what it compiles.
COMPILE_ONLY = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # only a real device can read an entry back
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
}


def _flags(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--devices", type=int, metavar="N", help="plan for N devices; default those here, if enough")
    where.add_argument("--compile", action="store_true", help="compile the step for the devices here")
    where.add_argument("--topology", metavar="TYPE:GRID", help="compile it for h100:8, h100:4x8, v5e:8x8, ...")
    parser.add_argument("--slices", type=int, metavar="N", help="with --topology, that many such slices")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(argv: list[str]) -> int:
    if any(word.startswith("--topology") for word in argv):  # before parsing, since plug-ins import JAX
        os.environ.update(COMPILE_ONLY)
    claim_gpu_memory()
    config, args = parse_run(argv, "plan", _flags)
    for name in ("devices", "slices"):
        if getattr(args, name) is not None and getattr(args, name) < 1:
            raise UserError(f"--{name} must be 1 or more.")
    if args.slices and not args.topology:
        raise UserError("--slices needs --topology, which describes one slice.")

    from lmc.parallel.mesh import build_mesh, describe_mesh
    from lmc.training.plan import abstract_mesh, plan, topology_mesh

    described = topology_mesh(config, args.topology, args.slices or 1) if args.topology is not None else None
    mesh = described or (build_mesh(config.mesh) if args.compile else abstract_mesh(config, args.devices))
    result = plan(config, mesh)
    print(json.dumps(dataclasses.asdict(result)) if args.json else _report(result, describe_mesh(mesh)))
    return 1 if result.compiled and not result.compiled.fits else 0


def _report(plan: "Plan", mesh: str) -> str:
    count, memory = math.prod(plan.mesh.values()), plan.bytes_per_device
    lines = [
        f"Model: {plan.model}",
        f"Parameters: {plan.parameters:,} in all, {plan.active_parameters:,} active, "
        f"{plan.trainable_parameters:,} trainable",
        f"FLOPs: {plan.flops_per_token:.3e} per token, in steps of {plan.tokens_per_step:,} tokens",
        f"Devices: {f'{count} as ' * (count > 1)}{mesh}, {plan.dtype}",
        "Memory per device:",
    ]
    for name, size in (memory | {"total": sum(memory.values())}).items():
        lines.append(f"  {name:12}{_size(size):>12}{'  (estimate)' * (name in ('activations', 'total'))}")
    return "\n".join(lines + (_verdict(plan.compiled) if plan.compiled else []))


def _verdict(verdict: "Verdict") -> list[str]:
    peak = f"a peak of {_size(verdict.peak_bytes)} per device" if verdict.peak_bytes else "too much for a device"
    lines = [f"Compiled for {verdict.device}: {peak}."]
    if verdict.capacity_bytes or not verdict.fits:
        room = f" in {_size(verdict.capacity_bytes)}" if verdict.capacity_bytes else ""
        lines.append(f"It fits{room}." if verdict.fits else f"It does not fit{room}. Try, in this order:")
    lines += [f"  {change}" for change in verdict.advice]
    if verdict.bytes_moved and verdict.scratch_bytes is not None:
        lines.append(f"In a step, each device uses {_size(verdict.scratch_bytes)} of scratch space, and moves:")
        lines.append(f"  {'in its memory':20}{_size(verdict.bytes_moved):>14}")
    for name, collective in (verdict.collectives or {}).items():
        lines.append(f"  {name:20}{_size(collective.bytes):>14}  in {collective.count:,}")
    return lines


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 // 10 else f"{count / 2**20:,.2f} MiB"
