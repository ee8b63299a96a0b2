"""The two-process example, on loopback."""

import os
import re
import signal
import subprocess
import sys

import distributed
import jax
import orbax.checkpoint as ocp
import pytest
from common import gpt

pytestmark = pytest.mark.slow


def run_launcher(directory):
    with subprocess.Popen(
        [sys.executable, distributed.__file__, f"--directory={directory}"],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=300)
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)  # The group includes its workers.
            raise
    assert launcher.returncode == 0, output
    return output


def test_two_processes_train_a_sharded_gpt_and_resume_exactly(tmp_path):
    output = run_launcher(tmp_path)

    sizes = re.findall(r"process (\d) holds the state of (\d+) of (\d+)", output)
    assert sorted(index for index, _, _ in sizes) == ["0", "1"]
    assert all(2 * int(local) == int(total) for _, local, total in sizes)
    losses = {k: float(x) for k, x in re.findall(r"(\w+): loss (\S+)", output)}
    assert losses["resumed"] == losses["uninterrupted"]

    # One process can read the whole model that the two saved.
    mesh = jax.make_mesh((1,), (distributed.MESH_AXIS,), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh), ocp.StandardCheckpointer() as checkpointer:
        template = distributed.create_train_state()
        saved = checkpointer.restore(tmp_path / "checkpoint", template)
        model, tokens = distributed.MODEL, distributed.TOKENS
        initial_loss = gpt.compute_validation_loss(model, template["params"], tokens)
        saved_loss = gpt.compute_validation_loss(model, saved["params"], tokens)
    assert saved["step"] == distributed.STEP_COUNT
    assert saved_loss < initial_loss - 0.25
