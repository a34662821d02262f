"""A contestant's process: `python -m comparison.serve CONTESTANT WORKLOAD SETTINGS`.

It answers once at its first batch, and then once for each line of input, all in JSON. It imports next to nothing, so
that the time to the first answer is the contestant's own.
"""

import importlib
import json
import os
import sys
from contextlib import closing
from typing import Any

from comparison.workloads import CONTESTANTS, WORKLOADS

_LIBRARIES = ("headrace", "ray", "torchrl", "pufferlib", "torch", "numpy", "gymnasium", "ale_py", "onnxruntime")


def versions() -> dict[str, str]:
    return {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}


def main(contestant: str, workload: str, settings: str) -> None:
    # Libraries print, also from C++, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(value: Any) -> None:
        print(json.dumps(value), file=answers, flush=True)

    module, name = CONTESTANTS[contestant].entry.split(":")
    make = getattr(importlib.import_module(f"comparison.contestants.{module}"), name)
    options = {**CONTESTANTS[contestant].options, **json.loads(settings)}
    with closing(make(WORKLOADS[workload], **options)) as running:
        running.first_batch()
        answer("ready")
        for request in map(json.loads, sys.stdin):
            answer(versions() if request == "versions" else running.run(*request))


if __name__ == "__main__":
    main(*sys.argv[1:])
