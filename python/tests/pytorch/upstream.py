"""Runs the CPU cases of PyTorch's own distributed_test.py on allhands, and compares the failures with KNOWN_FAILURES.

Many cases are skipped unless the backend is called "gloo" or "mpi". Those run on allhands too: the module is imported
under each of the three names, and then told the real one.
"""

import argparse
import importlib
import logging
import multiprocessing
import os
import sys
import tempfile
import unittest
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch._dynamo  # DDP needs it, and it would take each rank seconds.
from torch.testing._internal import common_distributed

import allhands.torch

FORK = multiprocessing.get_context("fork")
NAMES = ["allhands", "gloo", "mpi"]
MODULE = "torch.testing._internal.distributed.distributed_test"
KNOWN_FAILURES = {
    **{
        f"test_accumulate_gradients_no_sync{variant}": "it builds its model only for the built-in backends"
        for variant in ("", "_allreduce_hook", "_allreduce_with_then_hook", "_grad_is_view")
    },
    "test_barrier_timeout_full_group": "it expects the wording of Gloo's error",
    "test_barrier_timeout_group": "it expects the wording of Gloo's error",
    "test_ddp_logging_data_cpu": 'PyTorch logs the name of any plug-in as "custom"',
    "test_monitored_barrier_gloo_rank_0_timeout": "a timeout of 0 stands for the group's timeout here",
}
_suites: dict[str, Any] = {}


def replace_decorators() -> None:
    """PyTorch's decorators would start the ranks first, only to have each of them skip."""
    skip = unittest.skip("it needs GPUs")
    common_distributed.skip_if_no_gpu = skip
    # It asks for 8 ranks, except under MPI, and its cases need 3.
    common_distributed.skip_if_small_worldsize = lambda case: case
    common_distributed.skip_if_lt_x_gpu = lambda _count, allow_cpu=False: (lambda case: case) if allow_cpu else skip


def load(name: str) -> Any:
    """The class of all cases. Their decorators look at the backend's name while the module is imported."""
    os.environ["BACKEND"] = name
    for feature in "plugin", "ddp", "subgroup":
        common_distributed.DistTestCases.backend_feature[feature].add(name)
    sys.modules.pop(MODULE, None)
    module: Any = importlib.import_module(MODULE)
    os.environ["BACKEND"] = module.BACKEND = "allhands"

    def set_up(case: Any) -> None:
        module.TestDistBackend.setUp(case)
        sys.modules[MODULE] = module
        case._start_processes(FORK.Process)

    return type("Suite", (module.TestDistBackend, module.DistributedTest._DistTestBase), {"setUp": set_up})


def run_case(case: str) -> tuple[str, str]:
    """Its outcome, and what it printed."""
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        for name, suite in _suites.items():
            if getattr(getattr(suite, case), "__unittest_skip__", False):
                continue
            result = unittest.TestResult()
            suite(case).run(result)
            if not result.wasSuccessful():
                log.seek(0)
                return "failed", f"as {name}: " + "".join(
                    text for _, text in result.errors + result.failures
                ) + log.read()
            if not result.skipped:
                return "passed", ""
    return "skipped", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="all, if none is named")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="cases at a time; they mostly sleep")
    args = parser.parse_args()
    os.environ["WORLD_SIZE"] = str(args.ranks)
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    replace_decorators()
    allhands.torch.register()
    for name in NAMES:
        _suites[name] = load(name)
    cases = args.cases or unittest.TestLoader().getTestCaseNames(_suites["allhands"])
    counts, new_failures = Counter[str](), 0
    with ProcessPoolExecutor(args.jobs, FORK) as pool:
        for case, (outcome, output) in zip(cases, pool.map(run_case, cases), strict=True):
            counts[outcome] += 1
            if outcome == "failed":
                print(f"FAILED {case}: {KNOWN_FAILURES.get(case) or output[:6000]}", flush=True)
                new_failures += case not in KNOWN_FAILURES
    print(f"PyTorch {torch.__version__}, {len(cases)} cases: {dict(counts)}")
    sys.exit(1 if new_failures or not counts["passed"] else 0)


if __name__ == "__main__":
    main()
