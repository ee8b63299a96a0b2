"""The workloads, by name."""

import functools

from ..workload import Workload
from . import (
    classification,
    diffusion,
    fine_tuning,
    gated_convolution,
    language,
    pinn,
    recommender,
    siren,
    skip_gram,
)

WORKLOADS = {
    "minilm": Workload(
        fine_tuning.create_minilm_problem,
        step_counts={"small": 128, "large": 192},
        rate_exponents={"small": -12, "large": -12},
        recommended_method="ap_fogdl_adam",
    ),
    "minilm_lora": Workload(
        functools.partial(fine_tuning.create_minilm_problem, lora_rank=8),
        step_counts={"small": 192, "large": 288},
        rate_exponents={"small": -7, "large": -7},
        recommended_method="ap_fogdl_adam",
    ),
    "distilgpt2": Workload(
        fine_tuning.create_gpt2_problem,
        step_counts={"small": 96, "large": 256},
        rate_exponents={"small": -12, "large": -12},
        recommended_method="ap_fogdl_adam",
    ),
    "distilgpt2_lora": Workload(
        functools.partial(fine_tuning.create_gpt2_problem, lora_rank=8),
        step_counts={"small": 96, "large": 256},
        rate_exponents={"small": -7, "large": -7},
        recommended_method="ap_fogdl_adam",
    ),
    "gpt_flax_init": Workload(
        functools.partial(language.create_gpt_problem, initialization="flax"),
        step_counts={"small": 1000, "large": 400},
        rate_exponents={"small": -7, "large": -9},
    ),
    "gpt_gpt2_init": Workload(
        functools.partial(language.create_gpt_problem, initialization="gpt2"),
        step_counts={"small": 1000, "large": 400},
        rate_exponents={"small": -9, "large": -10},
    ),
    "gpt_large_batch": Workload(
        functools.partial(
            language.create_gpt_problem, initialization="gpt2", batch_multiplier=16
        ),
        step_counts={"small": 500, "large": 200},
        rate_exponents={"small": -7, "large": -10},
    ),
    "llama": Workload(
        language.create_llama_problem,
        step_counts={"small": 1000, "large": 400},
        rate_exponents={"small": -8, "large": -10},
    ),
    "resnet": Workload(
        classification.create_resnet_problem,
        step_counts={"small": 500, "large": 1000},
        rate_exponents={"small": -6, "large": -7},
    ),
    "pinn": Workload(
        pinn.create_problem,
        step_counts={"small": 1000, "large": 4000},
        rate_exponents={"small": -5, "large": -8},
    ),
    "vit": Workload(
        classification.create_vit_problem,
        step_counts={"small": 600, "large": 1000},
        rate_exponents={"small": -8, "large": -10},
    ),
    "denoiser": Workload(
        diffusion.create_problem,
        step_counts={"small": 500, "large": 2000},
        rate_exponents={"small": -5, "large": -9},
    ),
    "skip_gram": Workload(
        skip_gram.create_problem,
        step_counts={"small": 600, "large": 1000},
        rate_exponents={"small": -5, "large": -6},
        recommended_method="ap_fogdl_adam",
    ),
    "gated_convolution": Workload(
        gated_convolution.create_problem,
        step_counts={"small": 5000, "large": 8000},
        rate_exponents={"small": -7, "large": -9},
        is_held_out=True,
    ),
    "siren": Workload(
        siren.create_problem,
        step_counts={"small": 1000, "large": 2000},
        rate_exponents={"small": -9, "large": -10},
        is_held_out=True,
    ),
    "recommender": Workload(
        recommender.create_problem,
        step_counts={"small": 1000, "large": 2000},
        rate_exponents={"small": -6, "large": -6},
        is_held_out=True,
        recommended_method="ap_fogdl_adam",
    ),
}
