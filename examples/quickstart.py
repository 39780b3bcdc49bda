"""Train TRPO on CartPole, save it, load it and score it."""

import tempfile

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_trust import TRPO

if __name__ == "__main__":
    model = TRPO("MlpPolicy", "CartPole-v1", seed=0).learn(100_000, progress_bar=True)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/cartpole")
        model = TRPO.load(f"{folder}/cartpole")
    mean, std = evaluate_policy(model, make_vec_env("CartPole-v1", seed=1), n_eval_episodes=20)
    print(f"Final score: {mean:.1f} ± {std:.1f} over 20 episodes (the most possible is 500)")
