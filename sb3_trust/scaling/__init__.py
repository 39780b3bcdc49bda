"""The units of observations, rewards and actions, and coordinates in which they do not matter."""
