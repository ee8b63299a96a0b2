"""The optimizers in NumPy and float64, on one vector, written from `docs/method.md`.

Each is a callable from the gradient g, θ, the last step Δ and the loss to the update.
"""

import math

import numpy as np
from numpy.linalg import norm


def compute_metric(step, alpha, delta):
    return (abs(step) + delta) ** (1 - alpha) / math.gamma(2 - alpha)


def compute_direction(g, step, gap, alpha=0.9, delta=1e-4):
    """Returns Caputo's direction, or Riemann–Liouville's if there is a loss `gap`."""
    caputo = g * compute_metric(step, alpha, delta)
    if gap is None:
        return caputo
    distance = abs(step) + delta
    return np.sign(g) * gap * distance**-alpha / math.gamma(1 - alpha) + alpha * caputo


def compute_cosine(a, b):
    return a @ b / (norm(a) * norm(b)) if norm(a) * norm(b) else 0.0


def compute_rms(x):
    return norm(x) / x.size**0.5


def compute_initial_scale(theta):
    return np.exp(np.log(np.maximum(abs(theta), 0.45 * theta.size**-0.25)).mean())


class FixedRate:
    def __init__(self, rate, momentum=0.0, **order):
        self.rate, self.momentum, self.order, self.velocity = rate, momentum, order, 0

    def __call__(self, g, theta, step, gap):
        d = compute_direction(g, step, gap, **self.order)
        self.velocity = self.momentum * self.velocity + d
        return -self.rate * self.velocity


class CertifiedRate:
    def __init__(self, compute_bound):
        self.compute_bound = compute_bound

    def __call__(self, g, theta, step, gap):
        d = compute_direction(g, step, gap)
        length = min(1, 1.9 * g @ d / norm(d) / self.compute_bound(norm(theta) + 1))
        return -length * d / norm(d)


class Bound:
    """The factors that both rates share, at a multiplier of 1."""

    def __init__(self):
        self.t, self.scale, self.log_gain = 0, None, math.log(0.005)
        self.evidence = self.log_boost = self.log_damping = self.length = 0.0
        self.mean_agreement = self.radial = self.mean_size = self.peak_size = 0.0

    @property
    def weight(self):
        return max(8 / (8 + self.t), 0.03)

    @property
    def boost(self):
        return math.exp(max(self.log_boost, 0))

    @property
    def attenuation(self):
        return math.exp(self.log_gain + self.log_damping)

    def update_scale(self, theta):
        scale = self.scale or compute_initial_scale(theta)
        self.scale = max(min(scale, compute_rms(theta)), 0.45 * theta.size**-0.25)

    def record_agreement(self, x, radial, peak_decay, bias=0):
        def add_vote(total, vote, bias=0):
            return max(total + (0.15 * (min(vote, 1) + bias - 0.25) if x else 0), -2)

        evidence = add_vote(self.evidence, np.sign(x), bias)
        surplus, self.evidence = max(evidence, 0), min(evidence, 0)
        self.mean_agreement += 8 / (100 + self.t) * (x - self.mean_agreement)
        self.radial += self.weight * (radial - self.radial)
        vote = x - (1 - self.radial**2) * max(self.mean_agreement, 0)
        is_warm = self.log_gain == 0
        self.log_boost = add_vote(self.log_boost, vote) if is_warm else 0
        self.log_gain = min(self.log_gain + surplus, 0)
        self.log_damping = min(self.log_damping + 0.15 * (x + 0.2), 0)
        self.peak_size *= math.exp(-surplus * peak_decay * is_warm * min(4 * x, 1))

    def limit_boost(self, max_boost):
        limit = max(math.log(max(max_boost, 1)) + self.log_damping, 0)
        self.log_boost = min(self.log_boost, limit)

    def compute_reference_size(self, size, usual_size, peak_weight=1):
        mean = self.mean_size
        mean = mean + self.weight * (min(size, 4 * usual_size) - mean) if mean else size
        self.mean_size, self.peak_size = mean, max(self.peak_size, mean)
        return max(mean, peak_weight * self.peak_size / 3.5)


class LeafRateOnAdam(Bound):
    def __init__(self, weight_decay=0.0):
        super().__init__()
        self.weight_decay = weight_decay
        self.mu = self.nu = self.memory = self.peak_norm = self.size = self.rms = 0.0

    def compute_adam_direction(self, g):
        clipped = min(norm(g), 4 * self.peak_norm or np.inf)
        self.peak_norm = max((1 - self.weight) * self.peak_norm, clipped)
        g = g * clipped / norm(g)
        b1, b2, b3 = (min(b, self.t / (self.t + 8)) for b in (0.85, 0.99, 0.995))
        self.mu = b1 * self.mu + (1 - b1) * g
        self.nu = b2 * self.nu + (1 - b2) * g**2
        self.memory = b3 * self.memory + (1 - b3) * g
        mean = (
            b1 * self.mu
            + (1 - b1) * g
            + 2 * np.clip(self.memory, -3 * abs(self.mu), 3 * abs(self.mu))
        )
        return mean / (np.sqrt(self.nu) + 1e-7)

    def __call__(self, g, theta, step, gap):
        if self.scale is None:
            self.scale = min(map(compute_initial_scale, (theta, theta - theta.mean())))
        d = self.compute_adam_direction(g) * compute_metric(step, 0.99, 1e-4)
        scale, decay = self.scale, (1 + self.t / 100) ** -0.5
        size, relative_step = d @ d / abs(d).sum(), 0.1 * self.attenuation
        d *= relative_step / (max(self.size, size / 2) if self.size else size)
        drift_scale = max(self.mean_agreement, 0) ** 4 * self.rms / 4
        boosted = max(self.boost * decay * scale, drift_scale)
        element_scales = np.minimum(boosted, np.maximum(scale, abs(theta)))

        x = compute_cosine(-g, step)
        if compute_rms(step) > max(
            2 * self.boost * self.length, 0.1 * decay * self.boost * scale / 4
        ):
            x = min(x, 2 * self.radial**2 - 1)
        x = min(x + 4 * max(-self.radial, 0) * max(-x, 0), 1)
        self.record_agreement(x, compute_cosine(theta, step), 0, self.log_damping)
        exponent = math.sqrt(self.mean_size / self.size) if self.size else 0
        self.limit_boost((max(norm(theta), scale) / (decay * scale)) ** exponent)
        self.size = self.compute_reference_size(size, self.size)
        self.rms = compute_rms(theta)
        self.length = compute_rms(d) * min(boosted, max(scale, self.rms))
        self.update_scale(theta)
        self.t += 1
        return -d * element_scales - relative_step * decay * self.weight_decay * theta


class ScalarRate(Bound):
    def __init__(self, alpha=0.99, delta=1e-4, amplification=1.9):
        super().__init__()
        self.alpha, self.delta, self.amplification = alpha, delta, amplification
        self.reference = self.last_change = self.violation = self.last_short = 0.0
        self.noise, self.initial_change, self.alignment = 1.0, 1.0, 0.7

    def measure_inexactness(self, g, reference, step):
        t, y = self.t, g - reference
        change = min(y @ y / (g @ g + reference @ reference), 1)
        recent = max(change, self.last_change) if t > 1 else change
        self.noise = min(min(recent, 1.1 * self.noise) + 1e-5, 1)
        self.last_change = change
        self.initial_change = min(self.initial_change, change if t < 3 else 1)
        violation = (y @ step <= 0 or norm(step) > 2 * self.length) * t / (t + 100)
        self.violation += 8 / (100 + t) * (violation - self.violation)
        return min(max(self.initial_change, self.violation**3) / 0.05, 1)

    def select_secant(self, g, y, d, step, metric):
        curvature, last_short = max(y @ step, 0), self.last_short
        long = step @ (step / metric) / curvature if curvature else 0
        self.last_short = short = curvature / (y @ (metric * y))
        is_long = short >= self.alignment * long
        self.alignment = 0.7 if is_long else 0.3 * self.alignment
        rate = long if is_long else min(short, last_short or np.inf)
        rate = rate if curvature else norm(g) / norm(y) * norm(step) / norm(d)
        return rate, is_long

    def __call__(self, g, theta, step, gap):
        d = compute_direction(g, step, gap, self.alpha, self.delta)
        metric = compute_metric(step, self.alpha, self.delta)
        d *= g @ d / (d @ (d / metric))
        skew = 1 - g @ d / (g @ (metric * g))
        self.update_scale(theta)
        scale, reference = self.scale, self.reference + 0 * g
        e = self.measure_inexactness(g, reference, step)
        q, decay = self.noise, (1 + self.t / 100) ** -0.5
        lag_discount = min(q / self.initial_change, 1) ** 2
        raw_noise = lag_discount * q
        x, radial = compute_cosine(g, reference), compute_cosine(theta, step)
        self.record_agreement(x, radial, peak_decay=e * lag_discount * max(q, 0.11))

        size, tree_size = (
            compute_rms(d) / scale,
            compute_rms(d) / max(compute_rms(theta), scale),
        )
        drift = e * raw_noise * self.mean_agreement * size / tree_size
        bound = 0.2 * self.attenuation * max(decay, drift / 2)
        bound /= self.compute_reference_size(size, self.mean_size, max(e, 0.11))
        bound /= max(size / self.mean_size / 2, 1)
        limit = max(
            max((1 - e) ** 2, raw_noise)
            / compute_rms(d / np.maximum(scale, abs(theta))),
            max(raw_noise * self.radial**2, 0.016) / tree_size,
        )
        self.limit_boost(limit / (q * bound))
        bound *= self.boost

        secant, is_long = self.select_secant(g, g - reference, d, step, metric)
        lower = self.amplification * q ** (0.5 if is_long else 2) * bound / (1 + e)
        rate = min(max(secant, lower), max(q, 0.11) / max(q, e) ** 2 * bound)
        long_step = skew * (1 - q) * self.amplification * 0.2 * decay
        long_step *= math.sqrt(self.mean_size / self.peak_size)
        rate = min(max(rate, is_long * long_step / tree_size), limit)
        self.t, self.length = self.t + 1, rate * norm(d)
        self.reference = g + (self.t >= 3) * min(2 * q**2, 0.97) * (reference - g)
        return -rate * d
