"""Feeds spoiled input to each parser, in a process with little memory and little time.

    python -m tests.fuzz.run --seconds 180 [TARGET ...]

A case follows from its target and its number, so `--first N --cases 1 TARGET` repeats one. It needs Linux.
"""

import argparse
import itertools
import mmap
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

# pyarrow's own allocator reserves more address space than the cap allows.
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"

import psutil

from tests.fuzz import files, messages

TARGETS = files.TARGETS | messages.TARGETS
SPARE_BYTES = 1 << 30
CASE_CPU_S = 10
MOST_FINDINGS = 8


def out_of_memory(error):
    return error is not None and (isinstance(error, MemoryError) or out_of_memory(error.__cause__))


def run_cases(name, numbers, seconds, progress):
    """`progress` holds the case in hand, and how many were accepted and refused."""
    findings = set()
    with tempfile.TemporaryDirectory() as folder:
        case, refusal = TARGETS[name](Path(folder))
        cap = psutil.Process().memory_info().vms + SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        warnings.simplefilter("ignore")
        deadline = time.process_time() + seconds
        for number in numbers:
            if time.process_time() > deadline or len(findings) >= MOST_FINDINGS:
                break
            progress[0] = number
            signal.setitimer(signal.ITIMER_PROF, CASE_CPU_S)
            try:
                case(random.Random(f"{name}/{number}"))
                progress[1] += 1
            except Exception as error:
                progress[2] += 1
                place = type(error), *traceback.extract_tb(error.__traceback__)[-1][:2]
                if (not isinstance(error, refusal) or out_of_memory(error)) and place not in findings:
                    findings.add(place)
                    print(f"{name}, case {number}:", *traceback.format_exception(error, limit=-2), flush=True)
    return bool(findings)


def fuzz(name, numbers, seconds):
    """Whether all went well."""
    progress = memoryview(mmap.mmap(-1, 24)).cast("q")
    if not (child := os.fork()):
        try:
            os._exit(run_cases(name, numbers, seconds, progress))
        finally:
            traceback.print_exc()
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    ending = f"; {signal.Signals(-status).name} in case {progress[0]}" if status < 0 else "; FAILED" * bool(status)
    print(f"{name}: {progress[1]} accepted, {progress[2]} refused{ending}", flush=True)
    return not status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=180, help="of CPU, for each target")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int)
    given = parser.parse_args()
    cases = itertools.islice(itertools.count(given.first), given.cases)
    passed = [fuzz(name, cases, given.seconds) for name in given.targets or TARGETS]
    sys.exit(not all(passed))
