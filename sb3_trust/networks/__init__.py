"""A policy as a function: its outputs, their distribution, and their derivatives in the weights."""
