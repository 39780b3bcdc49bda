"""All that leans on the internals of SB3, sb3-contrib or torch."""
