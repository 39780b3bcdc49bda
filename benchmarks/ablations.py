"""The algorithms without the parts that no argument turns off."""

from unittest import mock

from sb3_trust.policy import standardize

from sb3_trust import TRPO


class NoHeadroom(TRPO):
    def train(self):
        with mock.patch.object(standardize.Standardization, "_roomy_readers", lambda own, headroom: own._readers):
            super().train()


class NoHeavyTails(TRPO):
    def train(self):
        with mock.patch.object(standardize, "_tail_variance", lambda squares: 0):
            super().train()
