"""The short examples, run as scripts."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

from tests.support.markdown import parse_table

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """Runs a script as the main program in an empty directory; returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES_DIRECTORY / name), run_name="__main__")
        return capsys.readouterr()

    return run_script


def parse_losses(output):
    """Returns the initial and the final loss, by name."""
    rows = re.findall(r"(?m)^(.+): loss (\S+) -> ([^\s,]+)", output)
    return {name: (float(initial), float(final)) for name, initial, final in rows}


def assert_panels_have_curves(path, column_count):
    # Only the curves have color.
    has_color = np.ptp(matplotlib.image.imread(path)[..., :3], axis=-1) > 0.3
    for column in np.array_split(has_color, column_count, axis=1):
        assert column.sum() > 500


def test_quickstart(run_example):
    output, progress = run_example("quickstart.py")
    ours, prodigy, adam = parse_table(output)
    assert [row["Optimizer"] for row in (ours, prodigy)] == ["AP-FOGDL", "Prodigy"]
    assert float(ours["Loss"]) <= 0.007
    assert 2 * int(ours["Epochs"]) < min(int(prodigy["Epochs"]), int(adam["Epochs"]))
    assert "epoch" in progress
    assert_panels_have_curves("quickstart.png", column_count=2)


def test_linen(run_example):
    losses = parse_losses(run_example("linen.py").out)
    # The Riemann–Liouville direction does not vanish with the gradient.
    min_reductions = {"caputo": 100, "riemann_liouville": 10}
    assert list(losses) == list(min_reductions)
    for name, (initial, final) in losses.items():
        assert final < initial / min_reductions[name]


def test_chaining(run_example):
    losses = parse_losses(run_example("chaining.py").out)
    assert len(losses) == 5
    for name, (initial, final) in losses.items():
        assert final < initial / 10, name


def test_checkpoint(run_example):
    def train_until(directory, step):
        output = run_example("checkpoint.py", directory, f"--steps={step}").out
        return output.splitlines()

    (partial,), (expected,) = train_until("resumed", 20), train_until("complete", 60)
    assert train_until("resumed", 60) == ["Resumed at step 20", expected]
    assert float(expected.split()[-1]) < float(partial.split()[-1])


def test_compare_orders(run_example):
    arguments = ["--orders", "0.5", "1", "--steps", "50"]
    rows = parse_table(run_example("compare_orders.py", *arguments).out)
    assert len(rows) == 5
    # Order 1 is gradient descent in every variant; order 0.5 tells them apart.
    assert len({row["α = 1"] for row in rows}) == 1
    assert len({row["α = 0.5"] for row in rows}) == 5
    assert all(float(row["α = 0.5"]) < 0.2 for row in rows)
    assert_panels_have_curves("compare_orders.png", column_count=5)


@pytest.mark.parametrize(
    "argument", ["--orders=1.5", "--learning-rate=0", "--terminals=nan", "--steps=0"]
)
def test_compare_orders_rejects_invalid_arguments(run_example, argument, capsys):
    with pytest.raises(SystemExit):
        run_example("compare_orders.py", argument)
    option, value = argument.split("=")
    assert re.search(f"error: .*{option}.* got .*{value}", capsys.readouterr().err)
