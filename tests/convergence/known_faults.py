"""The runs that miss their thresholds. `docs/choosing.md` lists each as a limit."""

# From a regular expression for a test's name to the cause.
KNOWN_FAULTS = {
    r"(network_stays|pure_noise).*_(adam|muon)-\w+-trace_0\.99": (
        "A momentum with a horizon of 100 steps looks like a distant optimum."
    ),
    r"pure_noise\[ap_fogdl-preceding-scale_by_lion": (
        "After Lion, one rate returns slowly from a long random walk."
    ),
    r"after_transform.*(far-scale_by_lion|liouville-far-(scale_by_adam|orthog))": (
        "On an input of signs, one rate grows a single distant weight slowly."
    ),
    r"quadratic_after_momentum.*scale_by_adam": (
        "Adam's scaling of an exact gradient can cause a late spike."
    ),
    r"quadratic_stays.*\[ap_fogdl-following-scale_by_lion": (
        "A following Lion takes steps of 1, whatever the rate."
    ),
    r"relu_network_on_exact_gradients\[ap_fogdl-0\.01": (
        "In some starts a kink passes for noise, and the bound's steps kill units."
    ),
    r"large_mean\[ap_fogdl_adam": "One huge element damps the others of its leaf.",
    r"temperature.*direct_with_exact_pairs": "The temperature crosses zero.",
}
