"""The optimizers that run on the random problems, each with its baseline."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import optax

import optax_fractional

from .runs import OptimizerFactory


class Entry(NamedTuple):
    """`baseline` names the Optax optimizer that is tuned for each problem."""

    make_optimizer: OptimizerFactory
    baseline: str


def _make_entry(
    factory: Callable[..., optax.GradientTransformation],
    baseline: str,
    preceding: optax.GradientTransformation | None = None,
) -> Entry:
    def make_optimizer(
        schedule: optax.Schedule, _: None
    ) -> optax.GradientTransformation:
        return optax.chain(
            preceding or optax.identity(), factory(learning_rate=schedule)
        )

    return Entry(make_optimizer, baseline)


_PRECEDING_TRANSFORMS = {
    "clipping": optax.clip_by_global_norm(1.0),
    "momentum": optax.trace(0.9),
    "adam": optax.scale_by_adam(),
    "lion": optax.scale_by_lion(),
}
_RIEMANN_LIOUVILLE = functools.partial(
    optax_fractional.ap_fogdl, derivative="riemann_liouville"
)
OPTIMIZERS = {
    "ap_fogdl_adam": _make_entry(optax_fractional.ap_fogdl_adam, "adam"),
    "ap_fogdl_muon": _make_entry(optax_fractional.ap_fogdl_muon, "adam"),
    "prodigy": _make_entry(optax.contrib.prodigy, "adam"),
    "ap_fogdl": _make_entry(optax_fractional.ap_fogdl, "sgd"),
    "ap_fogdl_riemann_liouville": _make_entry(_RIEMANN_LIOUVILLE, "sgd"),
    **{
        f"ap_fogdl_after_{name}": _make_entry(optax_fractional.ap_fogdl, "sgd", value)
        for name, value in _PRECEDING_TRANSFORMS.items()
    },
}
