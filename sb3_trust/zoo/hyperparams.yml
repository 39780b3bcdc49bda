# RL Zoo's settings for npg, trust_trpo and kl_ppo. Whatever an entry leaves out is the algorithm's own default,
# which standardizes observations and rewards itself, so no entry asks for `normalize`.
# docs/zoo.md says which entries were measured.

default: &default
  policy: MlpPolicy
  n_timesteps: 1000000

atari:
  policy: CnnPolicy
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 8
  n_steps: 256
  ent_coef: 0.01
  learning_rate: 0.00025
  n_timesteps: 10000000

CartPole-v1: &short
  <<: *default
  n_timesteps: 100000
Acrobot-v1: *short
Pendulum-v1: *short
MountainCar-v0: *default
MountainCarContinuous-v0:
  <<: *short
  use_sde: true

Ant-v5: *default
HalfCheetah-v5: *default
Hopper-v5: *default
Walker2d-v5: *default
Swimmer-v5:
  <<: *default
  gamma: 0.9999
Humanoid-v5:
  <<: *default
  n_timesteps: 5000000
InvertedPendulum-v5: *short
InvertedDoublePendulum-v5: &medium
  <<: *default
  n_timesteps: 300000
Reacher-v5: *medium
