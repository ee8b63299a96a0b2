"""How often an untuned optimizer fails on randomly drawn supervised problems."""
