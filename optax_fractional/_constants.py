"""The constants of each optimizer, where they differ from those of the classes."""

from optax_fractional._directions.adam import AdamConfig
from optax_fractional._rates.bound import BoundConfig
from optax_fractional._rates.secant import SecantConfig

ADAM_DIRECTION = AdamConfig()
ADAM_BOUND = BoundConfig(fresh_warmup=0.2)
# An orthogonalized step spreads over all directions, so its cosines are small.
MUON_BOUND = BoundConfig(
    fresh_warmup=0.4, max_peak_ratio=2.0, overshoot_cosine=0.05, damping_rate=0.05
)
# A steep start inflates the peak of a direction that has the gradient's unit.
_GRADIENT_BOUND = BoundConfig(peak_decay=8.0)
# Lion's direction, for one, has a longer memory than ours at the same size.
WRAPPER_BOUND = _GRADIENT_BOUND._replace(max_relative_step=0.07)
# `amplification` multiplies this bound.
SCALAR_BOUND = _GRADIENT_BOUND._replace(
    magnitude_weight=0.33, initial_warmup=0.015, slope_margin=-0.05, decay_steps=70.0
)
AMPLIFICATION = 1.9
SECANT = SecantConfig()
