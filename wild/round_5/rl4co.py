"""RL4CO's routing policies, on ten cities, with its own modules and Trainer."""

from functools import partial

import torch
from lightning import seed_everything
from rl4co.envs import CVRPEnv, TSPEnv
from rl4co.models import AMPPO, POMO, AttentionModel, SymNCO
from rl4co.utils.trainer import RL4COTrainer

from wild.round_3._training import QUIET

SMALL = {"embed_dim": 32, "num_encoder_layers": 2, "num_heads": 4, "feedforward_hidden": 64}


@torch.no_grad()
def tour_length(model, problems):
    tours = model.policy.eval()(problems.clone(), model.env, phase="test", decode_type="greedy")
    model.policy.train()
    return -tours["reward"].mean().item()


def route(method, problem, seed, batch_size=32, steps=40, lr=1e-3, **settings):
    seed_everything(seed)
    env = problem(generator_params={"num_loc": 10})
    model = method(
        env,
        policy_kwargs=SMALL,
        batch_size=batch_size,
        val_batch_size=128,
        train_data_size=steps * batch_size,
        val_data_size=128,
        test_data_size=128,
        optimizer_kwargs={"lr": lr},
        **settings,
    )
    held_out = env.reset(batch_size=[256])
    untrained = tour_length(model, held_out)
    RL4COTrainer(max_epochs=3, precision="32-true", enable_checkpointing=False, **QUIET).fit(model)
    return {"tour length": tour_length(model, held_out), "untrained": untrained}


attention = partial(route, AttentionModel, TSPEnv, 0)

HEALTHY = {
    "attention": partial(attention, baseline="mean"),
    "vehicles": partial(route, AttentionModel, CVRPEnv, 1, baseline="exponential"),
    "pomo": partial(route, POMO, TSPEnv, 2, batch_size=16),
    "symmetric": partial(route, SymNCO, TSPEnv, 3, batch_size=16),
    "proximal": partial(
        route, AMPPO, TSPEnv, 4, steps=34, mini_batch_size=32, critic_kwargs={"embed_dim": 32}
    ),
}
PLANTED = {
    # The rollout baseline calls eval() on the policy after the first epoch, and never train().
    "attention_as_published": (("eval-mode",), attention),
    "attention_high_rate": (("lr-too-high",), partial(attention, lr=1.0, baseline="mean")),
}
