"""The fast path: a stock MLP policy on the CPU, run on its weights directly, with no modules and no autograd."""
