"""Small problems with exact gradients, and the data that they share with tests."""
