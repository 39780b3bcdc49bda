import math

import pytest
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_trust.__main__ import main
from sb3_trust.compare import load, values


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env CartPol-v1", "CartPol"),
        ("--env no_such_module:Env-v0", "no_such_module"),
        ("--env-kwargs gravity=1", "gravity"),
        ("--wrapper NoSuchWrapper", "NoSuchWrapper"),
        ("--wrapper TimeLimit(5)", "NAME(argument=value"),
        ("--algos trpoo", "Choose from"),
        ("--algos trpo", "same label"),
        ("--algos sac", "sac cannot start"),
        ("--steps 0", "steps"),
        ("--steps nan", "steps"),
        ("--seeds 0", "seeds"),
        ("--eval-points 5", "needs eval_episodes"),
        ("--set trpo.target_kl=-1", "target_kl"),
        ("--set trpo.target_lk=1", "target_lk"),
        ("--set ppo.gamma=0.9", "ppo"),
        ("--set target_kl=1", "LABEL.ARGUMENT=VALUE"),
        ("--set trpo.gamma=print(1)", "literal"),
        ("--set trpo.policy_kwargs=dict(activation_fn=nn.Relu)", "Relu"),
        ("--target-return ppo", "target_return"),
        ("--baseline ppo", "baseline"),
        ("--score-range CartPole-v1=500,0", "the lower first"),
        ("--score-range Cart=0,500", "Cart"),
        ("--from elsewhere", "only reports"),
    ],
)
def test_a_bad_request_is_refused_before_training(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "--out", str(tmp_path / "x"), *f"--env CartPole-v1 --algos trpo --steps 100 {flags}".split()])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x=1e-3", 0.001),
        ("x = 1_000", 1000),
        ("x=1e5", 100_000),
        ("x=64,64", (64, 64)),
        ("x=-inf", -math.inf),
        ("x=float('inf')", math.inf),
        ("x=false", False),
        ("x=null", None),
        ("x='None'", "None"),
        ("x=fixed", "fixed"),
        *[(f"x={text}", text) for text in ("runs/tb", "./tb", "~/my logs", r"C:\runs\tb", "cuda:0", "data.csv", "a=b")],
        *[(f"x={name}.ReLU", th.nn.ReLU) for name in ("nn", "th.nn", "torch.nn")],
        ("x=[nn.ReLU, true, (1, -2)]", [th.nn.ReLU, True, (1, -2)]),
        ("x={net_arch: [8], activation_fn: ReLU}", {"net_arch": [8], "activation_fn": th.nn.ReLU}),
        ("x=dict(optimizer_class=th.optim.SGD)", {"optimizer_class": th.optim.SGD}),
        ("a.policy=MlpPolicy", "MlpPolicy"),
        ("a.policy=stable_baselines3.common.policies.ActorCriticPolicy", ActorCriticPolicy),
    ],
)
def test_values_as_people_type_them(text, value):
    parsed = values.assignment(text)[1]
    assert parsed == value and type(parsed) is type(value)


def test_the_flags_reach_the_run(tmp_path, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    flags = "--env short=CartPole-v1 --env-kwargs sutton_barto_reward=true --wrapper TimeLimit(max_episode_steps=2)"
    flags += " ClipReward(min_reward=3,max_reward=4) --flatten --algos a.b=a2c"
    flags += " --set a.b.tensorboard_log=runs/tb a.b.policy_kwargs.net_arch=[3] a.b.learning_rate=lin_1e-3"
    assert (
        main(
            [
                "compare",
                *flags.split(),
                *["--steps", "20", "--seeds", "1", "--first-seed", "7", "--out", "x", "--export", "x.jsonl"],
            ]
        )
        == 0
    )
    (run,) = load("x.jsonl")
    assert (run["env"], run["algo"], run["seed"], sum(run["return_sums"])) == ("short", "a.b", 7, 60)
    assert run["settings"]["env_kwargs"] == {"sutton_barto_reward": True}
    assert (run["arguments"]["net_arch"], run["arguments"]["learning_rate"]["start"]) == ([3], 0.001)
    assert run["settings"]["arguments"]["policy_kwargs"] == {"net_arch": [3]}
    assert list(tmp_path.glob("runs/tb/short_a_b_7_*/events*"))
