"""Fractional-order gradient descent with an adaptive rate, for Optax."""

from optax_fractional import calculus, smoothness
from optax_fractional._alias import (
    ap_fogdl,
    ap_fogdl_adam,
    ap_fogdl_certified,
    ap_fogdl_muon,
    fogd,
    scale_by_ap_fogdl,
    wrap_with_ap_fogdl,
)
from optax_fractional._diagnostics import get_diagnostics
from optax_fractional._directions.adam import ScaleByApFogdlAdamState
from optax_fractional._directions.orthogonal import scale_by_orthogonalization
from optax_fractional._layouts import LeafLayout, get_leaf_layouts
from optax_fractional._migration import migrate_state
from optax_fractional._rates.diagnostics import LeafDiagnostics
from optax_fractional._transforms.certified import ScaleByCertifiedState
from optax_fractional._transforms.fractional import (
    ScaleByFractionalState,
    scale_by_caputo,
    scale_by_riemann_liouville,
)
from optax_fractional._transforms.grunwald_letnikov import (
    ScaleByGrunwaldLetnikovState,
    scale_by_grunwald_letnikov,
)
from optax_fractional._transforms.scalar_rate import ScaleByApFogdlState
from optax_fractional._transforms.wrapper import WrapWithApFogdlState

__all__ = [
    "LeafDiagnostics",
    "LeafLayout",
    "ScaleByApFogdlAdamState",
    "ScaleByApFogdlState",
    "ScaleByCertifiedState",
    "ScaleByFractionalState",
    "ScaleByGrunwaldLetnikovState",
    "WrapWithApFogdlState",
    "ap_fogdl",
    "ap_fogdl_adam",
    "ap_fogdl_certified",
    "ap_fogdl_muon",
    "calculus",
    "fogd",
    "get_diagnostics",
    "get_leaf_layouts",
    "migrate_state",
    "scale_by_ap_fogdl",
    "scale_by_caputo",
    "scale_by_grunwald_letnikov",
    "scale_by_orthogonalization",
    "scale_by_riemann_liouville",
    "smoothness",
    "wrap_with_ap_fogdl",
]
