"""Fine-tunes BERT to classify docstring sentences by package, or GPT-2 on a text file.

python examples/fine_tuning.py                  # all weights, with ap_fogdl_adam()
python examples/fine_tuning.py --lora           # low-rank adapters and the head
python examples/fine_tuning.py --compare        # beside a grid of Adam's rates
python examples/fine_tuning.py --alpha 0.5 0.1  # pretrained weights as the terminal
python examples/fine_tuning.py --text book.txt  # DistilGPT2; also --lora, --compare
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import optax
from common import bert, checkpoints, docstring_task, fine_tuning_problems, gpt2
from common.arguments import parse_positive_integer
from common.fine_tuning_trainer import OptimizerFactory, Trainer
from common.rate_search import find_best_exponent
from common.tables import format_table
from common.weight_changes import measure_sparsity
from flax import nnx

from optax_fractional import ap_fogdl_adam

LORA_RANK = 8
# The rate search starts at 2 to these powers.
INITIAL_EXPONENT = -13
INITIAL_LORA_EXPONENT = -8

Metrics = dict[str, float]


def build_default_optimizer(initial_params: nnx.State) -> optax.GradientTransformation:
    return ap_fogdl_adam()


def build_terminal_optimizer(
    initial_params: nnx.State, alpha: float, delta: float
) -> optax.GradientTransformation:
    """The head is not pretrained, so it has order 1, which ignores the terminal."""
    orders = nnx.State({"encoder": alpha, "head": 1.0})
    return ap_fogdl_adam(alpha=orders, delta=delta, terminal=initial_params)


def build_adam(
    initial_params: nnx.State, learning_rate: float
) -> optax.GradientTransformation:
    return optax.adam(learning_rate)


def format_results(results: dict[str, list[Metrics]]) -> str:
    """Formats the mean of each metric, with its standard deviation over seeds."""

    def format_cell(values: list[float]) -> str:
        deviation = f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else ""
        return f"{np.mean(values):.3f}{deviation}"

    columns = list(next(iter(results.values()))[0])
    rows = [
        [name, *(format_cell([run[column] for run in runs]) for column in columns)]
        for name, runs in results.items()
    ]
    return format_table(["Optimizer", *columns], rows)


def run_experiments(
    trainer: Trainer, arguments: argparse.Namespace
) -> dict[str, list[Metrics]]:
    """Returns the metrics of each seed, by the name of the optimizer."""
    metric_name = trainer.problem.metric_name

    def run_seeds(
        name: str, build_optimizer: OptimizerFactory, **hyperparameters: float
    ) -> list[Metrics]:
        runs = []
        for seed in range(arguments.seeds or (3 if arguments.compare else 1)):
            initial_params = trainer.initialize_params(seed)
            description = f"{name}, seed {seed}"
            params = trainer.fine_tune(
                initial_params, build_optimizer, hyperparameters, seed, description
            )
            metrics = {metric_name: trainer.compute_metric(params)}
            if arguments.alpha:
                metrics |= measure_sparsity(trainer, params, initial_params)
            runs.append(metrics)
        return runs

    results = {}
    if arguments.text:
        initial_loss = trainer.compute_metric(trainer.initialize_params(0))
        results["None (pretrained)"] = [{metric_name: initial_loss}]
    name = "ap_fogdl_adam()"
    results[name] = run_seeds(name, build_default_optimizer)
    for alpha, delta in itertools.product(arguments.alpha, arguments.delta):
        name = f"Pretrained terminal, α = {alpha:g}, δ = {delta:g}"
        results[name] = run_seeds(
            name, build_terminal_optimizer, alpha=alpha, delta=delta
        )
    if not arguments.compare:
        return results

    adam_runs: dict[int, list[Metrics]] = {}

    def compute_adam_score(exponent: int) -> float:
        runs = run_seeds(f"Adam, 2^{exponent}", build_adam, learning_rate=2.0**exponent)
        adam_runs[exponent] = runs
        mean = float(np.mean([run[metric_name] for run in runs]))
        return -mean if trainer.problem.is_metric_maximized else mean

    best_exponent = find_best_exponent(
        compute_adam_score,
        INITIAL_LORA_EXPONENT if arguments.lora else INITIAL_EXPONENT,
    )
    for exponent, runs in sorted(adam_runs.items()):
        suffix = " (best)" if exponent == best_exponent else ""
        results[f"Adam, 2^{exponent}{suffix}"] = runs
    return results


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model",
        type=Path,
        metavar="DIRECTORY",
        help=f"a BERT checkpoint (default: download {bert.MINILM.repository}), or "
        f"with --text a GPT-2 checkpoint (default: {gpt2.DISTILGPT2.repository})",
    )
    parser.add_argument(
        "--steps",
        type=parse_positive_integer,
        default=120,
        help="steps per run (default: %(default)s)",
    )
    parser.add_argument(
        "--seeds",
        type=parse_positive_integer,
        help="runs per optimizer (default: 3 with --compare, otherwise 1)",
    )
    parser.add_argument(
        "--compare", action="store_true", help="also search for Adam's best rate"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--lora",
        action="store_true",
        help="train only low-rank adapters and any new head",
    )
    mode.add_argument(
        "--alpha",
        type=float,
        nargs="+",
        default=[],
        help="also train at these orders with the pretrained weights as the terminal, "
        "and measure how many weights change",
    )
    parser.add_argument(
        "--delta",
        type=float,
        nargs="+",
        default=[1e-6],
        help="the values of δ for each --alpha (default: 1e-6)",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--packages",
        nargs="+",
        default=docstring_task.PACKAGES,
        metavar="NAME",
        help="the installed packages that are the classes",
    )
    source.add_argument(
        "--task", type=Path, metavar="FILE", help="read a task from --save-task's file"
    )
    source.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="fine-tune a causal language model on this UTF-8 file",
    )
    parser.add_argument(
        "--save-task", type=Path, metavar="FILE", help="write the task and exit"
    )
    return parser


def load_classification_task(
    arguments: argparse.Namespace, model_directory: Path
) -> docstring_task.Task:
    if arguments.task:
        task = docstring_task.load_task(arguments.task)
    else:
        path = checkpoints.find_model_file(model_directory, checkpoints.TOKENIZER_FILE)
        task = docstring_task.build_task(path, arguments.packages)
    print(
        f"{len(task.train_labels)} training and {len(task.validation_labels)} "
        f"validation sentences from {', '.join(task.class_names)}"
    )
    return task


def main() -> None:
    parser = build_parser()
    arguments = parser.parse_args()
    if arguments.text and (arguments.alpha or arguments.save_task):
        parser.error("--alpha and --save-task are not allowed with --text")
    if arguments.text and not arguments.text.exists():
        parser.error(f"text file {arguments.text} does not exist")
    lora_rank = LORA_RANK if arguments.lora else None
    checkpoint = gpt2.DISTILGPT2 if arguments.text else bert.MINILM
    try:
        for alpha, delta in itertools.product(arguments.alpha, arguments.delta):
            ap_fogdl_adam(alpha=alpha, delta=delta)  # Checks the ranges before any run.
        model_directory = arguments.model or checkpoint.download()
        if arguments.text:
            problem = fine_tuning_problems.create_text_problem(
                model_directory, arguments.text, lora_rank
            )
        else:
            encoder = bert.load_encoder(model_directory)
            task = load_classification_task(arguments, model_directory)
            if arguments.save_task:
                docstring_task.save_task(task, arguments.save_task)
                return
            problem = fine_tuning_problems.create_classification_problem(
                encoder, task, lora_rank
            )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    trainer = Trainer(problem, arguments.steps)
    print(format_results(run_experiments(trainer, arguments)))


if __name__ == "__main__":
    main()
