"""The runs that miss their thresholds. `docs/choosing.md` lists each as a limit."""

# From a regular expression for a test's name to the cause.
KNOWN_FAULTS = {
    r"stays_bounded.*(trace_0\.99|scale_by_lion)": (
        "A momentum with a horizon of 100 steps looks like a distant optimum."
    ),
    r"network_stays_bounded.*muon-preceding-trace_0\.9\]": (
        "Two momenta grow the weights of one start in five."
    ),
    r"after_transform.*far-scale_by_(lion|adam)": (
        "On an input of signs, one rate grows a single distant weight slowly."
    ),
    r"(quadratic_after_momentum|raw_measurements).*scale_by_adam": (
        "Adam's scaling of a steady gradient passes for an exact gradient."
    ),
    r"large_mean\[ap_fogdl_adam-100000|that_moves\[ap_fogdl_adam-0\.01-500": (
        "The steps shrink too slowly for this precision."
    ),
    r"under_projection\[ap_fogdl-\(-0\.5": "The projection blurs the secants.",
    r"one_huge_gradient\[ap_fogdl-0\]": "The peak of the first size decays slowly.",
    r"gan_covers": "The slow mean lags behind the other network.",
    r"temperature.*muon-direct_with_exact_pairs": "The temperature crosses zero.",
}
