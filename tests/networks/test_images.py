"""Images: finding them, `network=cnn`, frame stacking, the shift, and their storage."""

from pathlib import Path

import gymnasium
import hosted_envs
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from support import VARIANTS, custom, hosted, last, make_engine, resumed_equals_whole, run, tiny
from torch.nn.functional import pad

from noeira_cli import evaluate, load_policy, make_env
from noeira_cli.config.load import resolve
from noeira_cli.config.sources import SearchPath
from noeira_cli.job.env import reference_env
from noeira_cli.job.memory import estimate
from noeira_cli.networks.cnn import CNN
from noeira_cli.replay.frames import FrameStore
from noeira_cli.spaces.observations import Image, Observations


def cnn_for(shape, **settings):
    return CNN(Observations.of(Box(0, 255, shape, np.uint8)).find_images(), 0, **settings)


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((84, 84, 3), 3),
        ((3, 84, 84), 3),
        ((4, 40, 50, 3), 12),
        ((2, 3, 20, 30), 6),
        ((8, 8, 111), 111),
        ((5, 300), 1),
        ((2, 2, 1), 1),
        ((240, 320, 3), 3),
    ],
)
def test_any_size_and_channel_order_fits(shape, channels):
    cnn = cnn_for(shape)
    assert cnn.trunks[0][0].in_channels == channels
    assert sum(weight.numel() for weight in cnn.parameters()) < 15e6
    assert cnn(torch.zeros(2, np.prod(shape) + 3)).shape == (2, cnn.outputs(np.prod(shape) + 3))


def test_84_pixels_get_the_nature_network_in_either_channel_order():
    first, last_ = cnn_for((4, 84, 84)), cnn_for((84, 84, 4))
    assert sum(weight.numel() for weight in first.parameters()) == 1_684_128
    last_.load_state_dict(first.state_dict())
    pixels = torch.randint(256, (2, 4, 84, 84)).float()
    expected = first.trunks[0](pixels / 255)
    torch.testing.assert_close(first(pixels.flatten(1)), expected)
    torch.testing.assert_close(last_(pixels.permute(0, 2, 3, 1).flatten(1)), expected)


def test_the_shift_is_a_crop_of_the_image_with_its_edges_repeated():
    cnn, pixels = cnn_for((6, 7, 2), shift=2, frame_stack=2), torch.rand(2, 6, 7, 2)
    padded = pad(pixels.permute(0, 3, 1, 2), (2, 2, 2, 2), mode="replicate").permute(0, 2, 3, 1)
    crops = {(*padded[:, y : y + 6, x : x + 7].flatten().tolist(), 9.0) for y in range(5) for x in range(5)}
    torch.manual_seed(0)
    moved = cnn.augment(pad(pixels.flatten(), (0, 1), value=9).expand(500, -1))
    assert set(map(tuple, moved.tolist())) == crops


@given(
    st.integers(1, 3), st.integers(4, 30), st.lists(st.tuples(*[st.sampled_from("...tc")] * 2), min_size=1, max_size=40)
)
def test_stored_frames_come_back_as_the_stacks_that_were_seen(count, capacity, endings):
    """Each of two environments goes on (.), terminates (t) or is cut (c). A row is [mask, frames, one more value]."""
    inputs = Observations(mask_size=1, images=(Image("obs", 0, (1, 1, 1, 1), 1.0, True),), frame_stack=count)
    store, fresh = FrameStore(inputs, 2, capacity, 1), iter(range(1, 256))
    stacks, stored = [[next(fresh)] * count for _ in range(2)], []
    for ending in endings:
        following = [[*stack[1:], next(fresh)] for stack in stacks]
        obs, next_obs = (torch.tensor([[1.0, stack[-1], -0.5] for stack in each]) for each in (stacks, following))
        terminated, done = (torch.tensor([one in kinds for one in ending]) for kinds in ("t", "tc"))
        stored += zip(*store.add(obs, next_obs, terminated, done), stacks, following, ending, strict=True)
        stacks = [stack if one == "." else [next(fresh)] * count for stack, one in zip(following, ending, strict=True)]
    cuts = sum(ending.count("c") for ending in endings)
    assert len(stored) <= store.written <= len(stored) + cuts + 2
    for obs, next_obs, stack, next_stack, ending in stored[-capacity:]:
        expanded, whole = store.expand(torch.stack([obs, next_obs]))
        assert whole[0] or cuts > 0.1 * capacity
        if whole[0]:
            assert expanded[0].tolist() == [1, *stack, -0.5]
            assert ending == "t" or expanded[1].tolist() == [1, *next_stack, -0.5]


def test_the_learner_and_the_policy_stack_frames_as_gymnasiums_wrapper_does():
    engine = make_engine(tiny(*hosted("Screen"), "network.frame_stack=3", "env.max_episode_steps=4", agent="dqn"))
    collector, policy, expected, seen = engine.collector, engine.learner.policy(), [], []
    policy.greedy.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    wrapped = gymnasium.wrappers.FrameStackObservation(gymnasium.Wrapper(hosted_envs.Screen()), 3)
    wrapped.env = gymnasium.wrappers.TransformObservation(wrapped.env, np.copy, None)
    for step in range(8):
        if step % 4 == 0:
            policy.reset()
            obs, _ = wrapped.reset(seed=collector.env.task.get_extra_state()["seeds"][0])
        expected.append(torch.tensor(obs).flatten().float())
        policy({"obs": collector.obs["obs"]})
        collector.collect(randomly=True)
        obs, *_ = wrapped.step(0)
    learner = engine.learner
    replayed, _ = learner.frames.expand(learner.replay.read(torch.arange(0, 32, 4), 1.0).obs)
    assert torch.equal(replayed, torch.stack(expected)) and torch.equal(torch.stack(seen), replayed)
    assert learner.frames.frames.dtype == collector.obs["obs"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("agent", "more"),
    [
        (
            "ppo",
            "env.discrete=true agent.learning_rate=3e-3 total_steps=1200 agent.bptt_horizon=12 agent.minibatch_size=24",
        ),
        ("dqn", "env.discrete=true agent.critic_lr=3e-3 total_steps=600"),
        ("sac", "agent.critic_lr=3e-3 agent.actor_lr=2e-3 agent.alpha=[[400,1],[800,0.02]] total_steps=1200"),
    ],
)
@pytest.mark.slow
def test_each_agent_learns_from_a_picture_and_a_vector_together(agent, more):
    job = tiny(
        *custom("Dot"), "network.features=8", "agent.gamma=0", *more.split(), "trainer.eval_every=0", agent=agent
    )
    run([*job, "run_dir=run"])
    result = evaluate("run", 20, trust=True)
    assert sum(result["returns"]) / sum(result["lengths"]) > 0.9


def test_cnn_is_chosen_for_pictures_unless_the_user_chose_and_the_run_resumes(cli):
    job = tiny(*hosted("Screen"), "env.kwargs.shape=[3,12,16]", agent="ppo")
    resumed_equals_whole(job)
    network = last("whole")["config"]["network"]
    assert (network["name"], network["hidden"], network["activation"]) == ("cnn", [16, 16], "relu")
    assert load_policy("whole")(np.zeros((3, 12, 16), np.uint8)) in (0, 1)
    out = cli("train", *job, "total_steps=24")[1]
    assert "network: cnn (chosen because" in out and "12×16 with 3 channel(s) (first)" in out
    assert "cnn" not in cli("train", *job, "total_steps=24", "network=mlp", "run_dir=flat")[1]
    assert run(["resume=flat", "trust=true", "total_steps=48"])["steps"] == 48


def test_make_env_flattens_pictures_unless_asked():
    settings = {"entry_point": hosted("Screen")[1].partition("=")[2]}
    flat, kept = (make_env("gymnasium", 2, **settings, **more).reset(seed=0) for more in ({}, {"images": True}))
    assert kept["obs"].dtype == torch.uint8 and torch.equal(kept["obs"].flatten(1).float(), flat)


def test_a_million_large_transitions_are_estimated_at_under_25_gb():
    config = resolve(
        [*hosted("Screen"), "env.kwargs.shape=[84,84,3]", "agent=dqn", "network.frame_stack=3"], SearchPath()
    )
    (needs,) = estimate(config, reference_env(config, 1), None, torch.device("cpu")).values()
    assert 84 * 84 * 3 * 1e6 < sum(needs.values()) < 25e9


@pytest.mark.parametrize(("name", "kind"), [("pixels", "onnx"), ("masked pixels", "torch")])
@pytest.mark.slow
def test_a_policy_on_stacked_frames_exports(cli, name, kind):
    run([*VARIANTS[name], "total_steps=48", "run_dir=run"])
    status, out, err = cli("export", "checkpoint=run", f"format={kind}")
    assert status == 0, err
    assert "-> action, next_state" in out
    assert "no step for convolutions" in cli("export", "checkpoint=run", "format=bin")[2]


def test_an_environment_that_draws_itself_is_filmed(cli):
    run(tiny(*hosted("Screen"), "total_steps=24", "run_dir=run", agent="ppo"))
    assert cli("eval", "checkpoint=run", "trust=true", "episodes=1", "video=film.gif")[::2] == (
        0,
        "filming 13 steps ...\n",
    )
    assert Path("film.gif").stat().st_size


@pytest.mark.parametrize(
    ("job", "message"),
    [(["env=pendulum"], "network=cnn needs images"), ([*custom("Dot"), "agent=td3"], "does not fit network=cnn")],
)
def test_cnn_is_refused_where_it_does_not_fit(cli, job, message):
    status, _, err = cli("train", *job, "network=cnn")
    assert status == 2
    assert message in err


def scale_of(folder):
    return {float(value) for name, value in last(folder)["state"].items() if name.endswith("pixel_scales")}


@pytest.mark.parametrize(("code", "divisor"), [(8, 8), (200, 255)])
def test_a_grid_of_codes_is_scaled_by_its_codes_and_a_small_picture_by_its_bound(cli, code, divisor):
    job = tiny(*hosted("Cells"), f"env.kwargs.code={code}", "env.kwargs.after=3", "total_steps=48", agent="dqn")
    assert ("grid of codes" in cli("train", *job, "run_dir=run")[1]) == (divisor == 8)
    assert scale_of("run") == {float(np.float32(1 / divisor))}
    policy, seen = load_policy("run"), []
    policy.greedy.values[0].trunks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    policy(np.full((6, 6, 2), code, np.uint8))
    torch.testing.assert_close(seen[0], torch.full((1, 2, 6, 6), code / divisor))


def test_weights_keep_their_scale_even_if_they_are_older_than_the_buffer():
    job = tiny(*hosted("Cells"), "total_steps=24", agent="ppo")
    run([*job, "run_dir=run"])
    run([*job, "env.kwargs.code=4", "init_from=run", "run_dir=tuned"])
    assert scale_of("tuned") == {1 / 8}
    saved = last("run")
    saved["state"] = {name: value for name, value in saved["state"].items() if "pixel_scales" not in name}
    torch.save(saved, "run/checkpoints/last.pt")
    run([*job, "init_from=run/checkpoints/last.pt", "run_dir=older"])
    run(["resume=run", "trust=true", "total_steps=48"])
    assert scale_of("run") == scale_of("older") == {float(np.float32(1 / 255))}


def test_frame_stack_on_vectors_is_blamed_by_name(cli):
    status, _, err = cli("train", *hosted("Walk"), "network.frame_stack=4")
    assert status == 2
    assert "network.frame_stack is for images" in err and "env.history=4" in err
    assert "cnn" not in err
