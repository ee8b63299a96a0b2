"""All runs here are tiny."""

import pytest


@pytest.fixture(autouse=True)
def disable_optimizations(unoptimized):
    pass
