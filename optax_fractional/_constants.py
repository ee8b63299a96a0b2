"""The constants of each optimizer, where they differ from those of the classes."""

from optax_fractional._directions.adam import AdamConfig
from optax_fractional._rates.bound import BoundConfig
from optax_fractional._rates.secant import SecantConfig

ADAM_DIRECTION = AdamConfig()
ADAM_BOUND = BoundConfig(fresh_warmup=0.2)
MUON_BOUND = BoundConfig(max_peak_ratio=2.0)
# A steep start inflates the peak of a direction that has the gradient's unit.
_GRADIENT_BOUND = BoundConfig(peak_decay=5.0, fresh_warmup=0.0)
# A direction such as Lion's keeps moving elements that have no gradient.
WRAPPER_BOUND = _GRADIENT_BOUND._replace(max_relative_step=0.07, magnitude_weight=0.19)
# `amplification` multiplies this bound.
SCALAR_BOUND = _GRADIENT_BOUND._replace(
    initial_warmup=0.015, slope_margin=-0.05, decay_steps=70.0
)
AMPLIFICATION = 1.9
SECANT = SecantConfig()
