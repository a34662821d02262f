"""Runs strict mypy on a learner's code."""

import re
import subprocess
import sys

import pytest

USER_CODE = """
from typing import assert_type

import numpy as np
import torch
from numpy.typing import NDArray

from headrace import Recorder, SampleBatch, next_values, to_torch, vtrace


def on_torch(batch: SampleBatch, values: torch.Tensor, logp: torch.Tensor) -> torch.Tensor:
    view = to_torch(batch.time_major(), torch.device("cpu"))
    successors = next_values(values, values[0], values[0], view["final_index"])
    assert_type(successors, torch.Tensor)
    vs, advantages = vtrace(
        behaviour_logp=view["action_logp"], target_logp=logp, rewards=np.zeros((5, 2)), values=values,
        next_values=successors, terminateds=view["terminateds"], truncateds=view["truncateds"],
    )
    assert_type(vs, torch.Tensor)
    return (vs - values).square().mean() - (advantages * logp).mean()


def on_numpy(values: NDArray[np.float32], ends: NDArray[np.bool_]) -> NDArray[np.float32]:
    rows, unrolls = np.nonzero(ends)
    successors = next_values(values, [0.0, 0.0], values[ends], (rows, unrolls))
    next_values(values, values[0], values[ends], np.nonzero(ends))
    result = vtrace(
        behaviour_logp=values, target_logp=values, rewards=values, values=values, next_values=successors,
        terminateds=ends, truncateds=ends, valid=~ends,
    )
    result.vs.detach()  # attr-defined
    return result.pg_advantages


to_torch(3)  # arg-type
Recorder("out", max_rows_per_file=100).write(SampleBatch({}))
Recorder("out", max_rows_per_fiel=100)  # call-arg
Recorder("out", write_episodes="yes")  # arg-type
"""


@pytest.mark.slow
@pytest.mark.timeout(600)  # mypy reads all of torch.
def test_mypy_accepts_a_learner_without_casts_and_rejects_its_mistakes(tmp_path):
    (tmp_path / "learner.py").write_text(USER_CODE)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "learner.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = [(int(line), code) for line, code in re.findall(r"^learner.py:(\d+): error: .*\[(.+)\]$", output, re.M)]
    lines = enumerate(USER_CODE.splitlines(), 1)
    assert found == [(number, line.partition("# ")[2]) for number, line in lines if "# " in line], output
