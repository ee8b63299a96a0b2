"""Ordinary training runs that can break an adaptive rate, with default settings.

Each test judges several starts, which differ in their initial weights and batches, and
fails for an untrained model. `pytest tests/convergence -m "" --untrained` checks that.

`-k ap_fogdl_adam` selects one optimizer, and `-k "ap_fogdl and not ap_fogdl_"` selects
`ap_fogdl`. `ap_fogdl_muon` is `ap_fogdl_adam` with other defaults where no parameter is
a matrix, so most such problems omit it.
"""
