"""Checks rollmill's sampler and trainer on this GPU, in bfloat16, and times them.

The model has the shape of Qwen3-4B and random weights, so nothing is downloaded. It takes 8 GB of
the temporary folder. The exit code is 1 if a check fails.
"""

import argparse
import dataclasses
import random
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from gpu import workloads
from gpu.sides import PlainTrainer, Sampler, Trainer

from rollmill.pipeline.errors import InputError
from rollmill.pipeline.models.devices import describe_device, find_device
from rollmill.pipeline.models.identity import resolve_model
from rollmill.pipeline.models.loading import release_memory

LONGEST_ROW, MICRO_BATCH_TOKENS = 16_000, 4096
STEPS = {"long replies": workloads.long_replies, "short replies": workloads.short_replies}
# Errors are judged by that of plain transformers in bfloat16, as rounding grows with the model.
TIMES_ROUNDING = 2
MOST_OVER_ESTIMATE = 1.5
LEAST_OF_PLAIN_SPEED = 0.95


class Finding(NamedTuple):
    name: str
    text: str
    passed: bool | None = None
    """None for a figure that is only reported."""

    def __str__(self):
        verdict = {True: "ok", False: "FAILED", None: ""}[self.passed]
        return f"{verdict:7}{self.name}: {self.text}"


class Pass(NamedTuple):
    logprobs_T: torch.Tensor
    gradient: torch.Tensor


def backward(trainer, group):
    on_policy = [dataclasses.replace(example, behaviour=None) for example in group]
    logprobs_T, weights = torch.cat(trainer.backward(on_policy)), trainer.parameters
    gradient = torch.cat([weights[name].grad.flatten() for name in sorted(weights)])
    for weight in weights.values():
        weight.grad = None
    return Pass(logprobs_T.cpu(), gradient.cpu())


def backward_with_layouts(trainer, group):
    """Also returns the layouts that the model was given."""
    layouts = set()

    def note(_, __, inputs):
        masked = "mask" if inputs.get("attention_mask") is not None else "padded rows"
        layouts.add("row attention" if "tree_rows" in inputs else masked)

    with trainer.network.get_decoder().register_forward_pre_hook(note, with_kwargs=True):
        return backward(trainer, group), layouts


def timed(work, *arguments):
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started, result = time.perf_counter(), work(*arguments)
    wait()
    return time.perf_counter() - started, result


def step_speeds(trainer, sizes):
    """Tokens of whole rows a second, after one step to warm up. None if a step does not fit."""
    speeds = {}
    for name, rows_of in STEPS.items():
        first, *steps = (rows_of(sizes, step) for step in range(sizes.steps + 1))
        try:
            trainer.step(first)
            seconds = sum(timed(trainer.step, rows)[0] for rows in steps)
            speeds[name] = sum(len(row) for rows in steps for row in rows) / seconds
        except torch.OutOfMemoryError:
            speeds[name] = None
    return speeds


def check_memory(trainer, sizes, on_gpu):
    tokens = sizes.tokens(LONGEST_ROW)
    name, estimate = f"Peak memory at {tokens:,} tokens", trainer.estimated_memory(tokens, rows=2)
    rng = random.Random(0)
    rows = [row for _ in range(2) for row in workloads.group(rng, 1, [tokens - 1])]
    if not on_gpu:
        trainer.step(rows)
        return Finding(name, "measured only on a GPU")
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    try:
        trainer.step(rows)
    except torch.OutOfMemoryError:
        return Finding(name, f"out of memory; estimated {estimate / 2**30:.1f} GiB", False)
    peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    text = (
        f"{peak / 2**30:.1f} GiB ({reserved / 2**30:.1f} reserved), {peak / estimate:.2f} times "
        f"the estimate of {estimate / 2**30:.1f} (from 1 to {MOST_OVER_ESTIMATE})"
    )
    return Finding(name, text, 1 <= peak / estimate <= MOST_OVER_ESTIMATE)


def within_rounding(name, error, rounding):
    text = f"{error:.4f} (at most {TIMES_ROUNDING} times plain bfloat16's {rounding:.4f})"
    return Finding(name, text, bool(error <= TIMES_ROUNDING * rounding))


def check_logprobs(groups, ours, plain, exact):
    sampled_T = torch.tensor([value for g in groups.values() for e in g for value in e.behaviour])
    ours_T, plain_T, exact_T = (
        torch.cat([one.logprobs_T for one in side.values()]) for side in (ours, plain, exact)
    )
    rounding = (plain_T - exact_T).abs().mean()
    for name, gap_T in (
        ("sampler against trainer", sampled_T - ours_T),
        ("trainer against float32", ours_T - exact_T),
    ):
        yield within_rounding(f"Mean log-probability gap, {name}", gap_T.abs().mean(), rounding)


def check_gradient(layout, used, ours, plain, exact):
    name = f"Relative error of the gradient against float32, prefix tree by {layout}"
    if used != {layout}:
        return Finding(name, f"the trainer used {' and '.join(sorted(used))} instead", False)
    errors = ((side.gradient - exact.gradient).norm() for side in (ours, plain))
    return within_rounding(name, *(error / exact.gradient.norm() for error in errors))


def check_speed(name, ours, plain, on_gpu):
    name = f"Training step, {name}"
    if ours is None:
        return Finding(name, "out of memory", False)
    if plain is None:
        return Finding(name, f"{ours:,.0f} tokens/s; the plain step ran out of memory", True)
    text = f"{ours:,.0f} tokens/s, {ours / plain:.2f} times the plain step's {plain:,.0f}"
    return Finding(name, text, ours >= LEAST_OF_PLAIN_SPEED * plain if on_gpu else None)


def findings(folder, device, sizes):
    """One model is in memory at a time."""
    on_gpu, rng, layouts = device.startswith("cuda"), random.Random(0), sizes.layouts
    adapter = folder / "adapter"
    workloads.write_adapter(adapter, workloads.write_model(folder / "model", sizes, device))
    policy = resolve_model(str(folder / "model"), None), adapter, device
    release_memory()

    requests = [(workloads.random_tokens(rng, size), *rest) for size, *rest in layouts.values()]
    seconds, sampled = timed(Sampler(*policy).groups, requests)
    groups, steps = dict(zip(layouts, sampled, strict=True)), max(r[2] for r in requests)
    yield Finding("Embedded sampler", f"{1000 * seconds / steps:.0f} ms a decoding step")
    release_memory()

    trainer, ours, used = Trainer(*policy, MICRO_BATCH_TOKENS), {}, {}
    for layout, group in groups.items():
        ours[layout], used[layout] = backward_with_layouts(trainer, group)
    our_speeds = step_speeds(trainer, sizes)
    yield check_memory(trainer, sizes, on_gpu)
    del trainer
    release_memory()

    trainer = PlainTrainer(*policy, MICRO_BATCH_TOKENS)
    plain = {layout: backward(trainer, group) for layout, group in groups.items()}
    for name, speed in step_speeds(trainer, sizes).items():
        yield check_speed(name, our_speeds[name], speed, on_gpu)
    del trainer
    release_memory()

    trainer = PlainTrainer(*policy, budget=0, dtype=torch.float32)
    exact = {layout: backward(trainer, group) for layout, group in groups.items()}
    yield from check_logprobs(groups, ours, plain, exact)
    for layout in layouts:
        yield check_gradient(layout, used[layout], ours[layout], plain[layout], exact[layout])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, on the CPU")
    small = parser.parse_args(arguments).small
    try:
        device = "cpu" if small else find_device("cuda", "CUDA_VISIBLE_DEVICES")
    except InputError as error:
        parser.error(f"{str(error).partition(' Mend that')[0]} Without a GPU, give --small.")
    transformers.logging.disable_progress_bar()
    versions = (f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    print(describe_device(device), *versions, sep=", ", flush=True)
    failed = False
    with tempfile.TemporaryDirectory(prefix="rollmill-") as folder:
        sizes = workloads.SMALL if small else workloads.QWEN3_4B
        for finding in findings(Path(folder), device, sizes):
            print(finding, flush=True)
            failed |= finding.passed is False
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
