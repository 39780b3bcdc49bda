"""Microseconds per step of Tianshou's TRPO and NPG and SBX's PPO, beside ours in the same run.

They need an environment of their own:

    python -m venv /tmp/peers && /tmp/peers/bin/pip install tianshou sbx-rl "gymnasium[mujoco]"
    python -m benchmarks.other_libraries /tmp/peers/bin/python

All use 64×64 tanh networks. The peers take 2,048 samples for each update, and are timed after a first one, so that
JAX's compilation is left out.
"""

import subprocess
import sys
import time

STEPS = 8192
CELLS = [("Pendulum-v1", 1), ("Pendulum-v1", 8), ("HalfCheetah-v5", 1)]


def time_sb3(cls, env_id, n_envs, **kwargs):
    from stable_baselines3.common.env_util import make_vec_env

    model = cls("MlpPolicy", make_vec_env(env_id, n_envs), seed=0, **kwargs).learn(2048)
    start = time.perf_counter()
    model.learn(STEPS)
    return time.perf_counter() - start


def time_tianshou(name, env_id, n_envs):
    import gymnasium as gym
    import torch as th
    from tianshou import algorithm, data, env
    from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
    from tianshou.utils.torch_utils import policy_within_training_step

    sample = gym.make(env_id)
    nets = [Net(state_shape=sample.observation_space.shape, hidden_sizes=[64, 64], activation=th.nn.Tanh) for _ in "ab"]
    policy = ProbabilisticActorPolicy(
        actor=ContinuousActorProbabilistic(
            preprocess_net=nets[0], action_shape=sample.action_space.shape, unbounded=True
        ),
        dist_fn=lambda pair: th.distributions.Independent(th.distributions.Normal(*pair), 1),
        action_space=sample.action_space,
    )
    critic = ContinuousCritic(preprocess_net=nets[1])
    learner = getattr(algorithm, name)(policy=policy, critic=critic, optim=AdamOptimizerFactory(lr=1e-3))
    envs = env.DummyVectorEnv([lambda: gym.make(env_id)] * n_envs)
    collector = data.Collector(learner, envs, data.VectorReplayBuffer(2048, n_envs))
    collector.reset()
    times = []
    with policy_within_training_step(policy):
        for _ in range(1 + STEPS // 2048):
            collector.collect(n_step=2048)
            learner.update(buffer=collector.buffer, batch_size=None, repeat=1)
            collector.reset_buffer(keep_statistics=True)
            times.append(time.perf_counter())
    return times[-1] - times[0]


def show(library, env_id, n_envs):
    if library == "sb3_trust":
        import sb3_trust

        seconds = {name: time_sb3(getattr(sb3_trust, name), env_id, n_envs) for name in sb3_trust.__all__}
    elif library == "sbx":
        import sbx

        seconds = {"PPO": time_sb3(sbx.PPO, env_id, n_envs, n_steps=2048 // n_envs)}
    else:
        seconds = {name: time_tianshou(name, env_id, n_envs) for name in ("TRPO", "NPG")}
    print(env_id, n_envs, library, {name: round(value / STEPS * 1e6) for name, value in seconds.items()}, flush=True)


if __name__ == "__main__" and sys.argv[1] == "--show":
    for cell in CELLS:
        show(sys.argv[2], *cell)
elif __name__ == "__main__":
    for python, library in ((sys.executable, "sb3_trust"), (sys.argv[1], "tianshou"), (sys.argv[1], "sbx")):
        subprocess.run([python, __file__, "--show", library], check=True)
