"""The optimizers in NumPy and float64, on one vector, written from `docs/method.md`.

Each is a callable from the gradient g, θ, the last step Δ and the loss to the update.
"""

import collections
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


def divide(a, b):
    return a / b if b > 0 else 0.0


class Bound:
    """The bound that both rates share, at a multiplier of 1."""

    def __init__(self, max_step, warmup, margin, decay_steps, peak_decay):
        self.max_step, self.margin = max_step, margin
        self.decay_steps, self.peak_decay = decay_steps, peak_decay
        self.log_warmup, self.means = math.log(warmup), collections.defaultdict(float)
        self.t = self.decay_count = self.slope_sum = self.log_damping = 0
        self.peak = self.update_norm = self.outward_share = self.last_norm = 0

    @property
    def decay(self):
        return (1 + self.decay_count / self.decay_steps) ** -0.5

    @property
    def relative_step(self):
        ratio = self.means["product"] / self.means["norm"] if self.t else 1
        factor = self.decay * np.clip(math.sqrt(ratio), 0.3, 1)
        return self.max_step * math.exp(self.log_warmup + self.log_damping) * factor

    def average(self, name, value):
        self.means[name] += 8 / (8 + self.t) * (value - self.means[name])
        return self.means[name]

    def clip_gradient(self, g):
        limit = 10 * math.sqrt(self.t * self.means["grad"]) or np.inf
        return np.clip(g, -limit, limit)

    def compute_rate(self, d):
        self.size = self.average("square", d @ d) / self.average("sum", norm(d, 1))
        return self.relative_step / max(self.size, self.peak / 3.5)

    def record_step(self, slope, g, d, step, update, scale):
        grad_rms = math.sqrt(self.average("grad", g @ g))
        x = slope / grad_rms
        score = divide(x, math.sqrt(self.average("slope", x**2))) - self.margin
        slope_sum = max(self.slope_sum + 0.15 * score * (slope != 0), -2)
        excess, self.slope_sum = max(slope_sum, 0), min(slope_sum, 0)
        bound_norm = self.max_step * self.decay * scale * norm(d, 1) / norm(d)
        is_amplified = norm(step) > max(3 * self.update_norm, 0.1 * bound_norm)
        cosine = slope / max(norm(g), grad_rms) + max(self.outward_share, 0) ** 2
        change = -0.03 * (slope > 0) if is_amplified else 0.15 * (cosine + 0.2)
        self.average("product", norm(g) * (self.last_norm or norm(g)) / grad_rms**2)
        self.average("norm", g @ g / grad_rms**2)
        self.last_norm = norm(g)

        self.log_warmup = min(self.log_warmup + excess, 0)
        self.log_damping = min(self.log_damping + change, 0)
        self.decay_count = self.decay_count * math.exp(-excess * max(x - 1.5, 0)) + 1
        self.peak *= 1 - self.peak_decay / (self.decay_steps + self.t)
        self.peak, self.update_norm = max(self.peak, self.size), norm(update)
        self.t += 1


def compute_scales(theta, weight, limit):
    """Returns the scale of each element of a vector."""
    sigma = 0.45 * theta.size**-0.25
    return np.clip(weight * abs(theta), sigma, limit * sigma)


class LeafRateOnAdam(Bound):
    def __init__(self, weight_decay=0.0):
        super().__init__(0.1, warmup=0.03, margin=0.1, decay_steps=100, peak_decay=0)
        self.weight_decay, self.mu, self.nu, self.slow_mu = weight_decay, 0, 0, 0

    def compute_adam_direction(self, g):
        b1, b2, b3 = (min(b, self.t / (self.t + 8)) for b in (0.6, 0.999, 0.995))
        self.mu = b1 * self.mu + (1 - b1) * g
        self.nu = b2 * self.nu + (1 - b2) * g**2
        self.slow_mu = b3 * self.slow_mu + (1 - b3) * g
        clipped = np.clip(self.slow_mu, -1.5 * abs(self.mu), 1.5 * abs(self.mu))
        return (b1 * self.mu + (1 - b1) * g + 3 * clipped) / (np.sqrt(self.nu) + 1e-7)

    def __call__(self, g, theta, step, gap):
        g = self.clip_gradient(g)
        d = self.compute_adam_direction(g) * compute_metric(step, 0.99, 1e-4)
        if not self.t:
            self.scale_limit = max(norm(theta) / 0.45 / theta.size**0.25, 2)
        scaled = compute_scales(theta, 0.4, self.scale_limit) * d
        update = -self.compute_rate(d) * scaled
        shrinkage = self.weight_decay * self.relative_step * theta
        slope = divide(-g @ step, norm(step))
        share = -np.sign(theta) @ (g * abs(g)) / (g @ g)
        self.outward_share += 0.03 * (share - self.outward_share)
        self.scale_limit *= 1 + 0.15 * max(abs(self.outward_share) - 0.6, 0)
        self.record_step(slope, g, d, step, update, norm(scaled) / norm(d))
        return update - shrinkage


class ScalarRate(Bound):
    def __init__(self, alpha=0.99, delta=1e-4, amplification=1.9):
        super().__init__(0.1, warmup=0.015, margin=-0.05, decay_steps=70, peak_decay=8)
        self.alpha, self.delta, self.amplification = alpha, delta, amplification
        self.noise, self.alignment = 1, 0.7
        self.floor = self.curvature = self.last_short = 0
        self.reference = self.reference_weight = 0

    def record_input(self, g, y, step):
        change = y @ y / (g @ g + (g - y) @ (g - y))
        if self.t and norm(y) > 100 * self.curvature * norm(step):
            self.floor = max(self.floor, 100 * change)
        self.curvature = max(self.curvature, divide(norm(y), norm(step)))
        self.noise = max(min(change, 1.1 * self.noise) + 1e-5, self.floor)

        usual_norms = math.sqrt(self.average("change", y @ y) * self.means["grad"])
        product = divide(-y @ step, norm(step)) * self.last_norm
        self.average("lag", divide(product, max(norm(y) * self.last_norm, usual_norms)))

    def select_secant(self, y, step, metric):
        curvature, last_short = y @ step, self.last_short
        long = divide(step @ (step / metric), curvature)
        self.last_short = short = curvature / (y @ (metric * y))
        is_long = short >= self.alignment * long
        self.alignment = 0.7 if is_long else 0.3 * self.alignment
        if curvature <= 0:
            return math.sqrt(step @ (step / metric) / (y @ (metric * y)))
        return long if is_long else min(short, last_short if last_short > 0 else short)

    def __call__(self, g, theta, step, gap):
        g, reference = self.clip_gradient(g), self.reference + 0 * g
        d = compute_direction(g, step, gap, self.alpha, self.delta)
        metric = compute_metric(step, self.alpha, self.delta)
        d *= g @ d / (d @ (d / metric))
        scale = compute_scales(theta, 0.33, 1e6) @ d**2 / (d @ d)
        lag_factor = 0.1 ** np.clip(self.means["lag"] / 0.03, 0, 1)

        self.record_input(g, g - reference, step)
        secant = self.select_secant(g - reference, step, metric)
        bound = self.amplification * lag_factor * scale * self.compute_rate(d)
        is_exact = self.noise < 0.05
        rate = secant if is_exact and secant else bound * (1 if self.t else 0.003)
        rate = min(rate, self.decay * scale * norm(d, 1) / (d @ d))

        weight = 0 if is_exact else 0.97 * self.reference_weight
        weight = min(weight, rate / (1 - 0.97**0.5))
        self.reference_weight = weight + rate
        self.reference = (weight * reference + rate * g) / self.reference_weight
        slope = divide(g @ reference, norm(reference))
        self.record_step(slope, g, d, step, rate * d, scale)
        return -rate * d
