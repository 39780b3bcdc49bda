"""A business task whose rewards are money, and come a month or two after the action that earned them."""

import gymnasium as gym
import numpy as np


class Inventory(gym.Env):
    """Each day of a year, a wholesaler orders 0 to 6 pallets and pays for them at once, at about $3,000 each.

    They arrive 20 to 40 days later, and sell for $5,000 when a customer comes. Demand is seasonal, the supplier's price
    drifts, and a stored pallet costs $20 a day. The reward is the day's cash flow in dollars. Ordering nothing earns 0,
    so a short-sighted learner stops there. ``info["cost"]`` is 1 on a day when stock overflows the warehouse.
    """

    DAYS, SEASON, LEAD_DAYS = 360, 120, (20, 40)
    SALE_PRICE, USUAL_PRICE, STORAGE_PRICE = 5000.0, 3000.0, 20.0
    WAREHOUSE = 25

    action_space = gym.spaces.Discrete(7)
    # Days left, the season as a sine and cosine, the supplier's price, stock, and pallets due in each ten days ahead.
    observation_space = gym.spaces.Box(-np.inf, np.inf, (9,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.price = 0, 0, self.USUAL_PRICE
        self.season_start = self.np_random.uniform(0, self.SEASON)
        self.due = [0] * self.LEAD_DAYS[1]
        return self.observe(), {}

    @property
    def season(self):
        return 2 * np.pi * (self.season_start + self.day) / self.SEASON

    def observe(self):
        due = [sum(self.due[day : day + 10]) for day in range(0, len(self.due), 10)]
        state = [self.DAYS - self.day, np.sin(self.season), np.cos(self.season), self.price, self.stock, *due]
        return np.array(state, np.float32)

    def step(self, action):
        random, ordered = self.np_random, int(action)
        self.stock += self.due.pop(0)
        self.due.append(0)
        self.due[random.integers(*self.LEAD_DAYS, endpoint=True) - 1] += ordered

        sold = min(self.stock, random.poisson(2 + 1.2 * np.sin(self.season)))
        self.stock -= sold
        cash = sold * self.SALE_PRICE - ordered * self.price - self.stock * self.STORAGE_PRICE

        self.price += 0.1 * (self.USUAL_PRICE - self.price) + random.normal(0, 250)
        self.day += 1
        return self.observe(), float(cash), self.day == self.DAYS, False, {"cost": float(self.stock > self.WAREHOUSE)}


if __name__ == "__main__":
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    from sb3_trust import TRPO

    model = TRPO("MlpPolicy", Inventory(), seed=0).learn(100_000)
    print(f"A year's profit: ${evaluate_policy(model, Monitor(Inventory()))[0]:,.0f}")
