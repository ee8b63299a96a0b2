"""Chains whose other transforms are chosen at run time, so they share one program."""

import functools

import jax
import optax
from jax.tree_util import Partial

FOLLOWING_TRANSFORMS = {
    "identity": optax.identity(),
    "scale_by_lion": optax.scale_by_lion(),
    "nesterov": optax.trace(0.9, nesterov=True),
    **{f"trace_{decay}": optax.trace(decay) for decay in (0.5, 0.9, 0.99)},
}
PRECEDING_TRANSFORMS = FOLLOWING_TRANSFORMS | {
    "clipping": optax.clip_by_global_norm(1.0),
    "scale_by_rms": optax.scale_by_rms(),
    "scale_by_adam": optax.scale_by_adam(),
    "orthogonalized": optax.chain(optax.contrib.muon(1.0), optax.scale(-1.0)),
    "apply_every": optax.apply_every(2),
}


def select_transform(transforms, index):
    """Returns the transform at the traced `index` among the values of `transforms`."""
    transforms = list(transforms.values())

    def init_states(params):
        return [transform.init(params) for transform in transforms]

    def update_branch(i, updates, states, params):
        updates, state = transforms[i].update(updates, states[i], params)
        return updates, [*states[:i], state, *states[i + 1 :]]

    def update_selected(updates, states, params=None):
        branches = [functools.partial(update_branch, i) for i in range(len(transforms))]
        return jax.lax.switch(index, branches, updates, states, params)

    return optax.GradientTransformation(init_states, update_selected)


def _make_chain(make_optimizer, preceding_index, following_index, **options):
    return optax.chain(
        select_transform(PRECEDING_TRANSFORMS, preceding_index),
        make_optimizer(**options),
        select_transform(FOLLOWING_TRANSFORMS, following_index),
    )


def make_chain_factory(make_optimizer, preceding="identity", following="identity"):
    """Returns a factory of the optimizer between the two named transforms."""
    return Partial(
        _make_chain,
        make_optimizer,
        list(PRECEDING_TRANSFORMS).index(preceding),
        list(FOLLOWING_TRANSFORMS).index(following),
    )
