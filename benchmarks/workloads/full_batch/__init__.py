"""Steps to a target loss on small problems with exact gradients."""
