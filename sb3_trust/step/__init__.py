"""The parts of one update: the objective, the trust region, and the ways of moving within it."""
