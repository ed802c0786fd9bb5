"""The replays against plain lists of episodes."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from noeira_cli.replay.base import Layout, Transitions
from noeira_cli.replay.prioritised import PrioritisedReplay, SumTree
from noeira_cli.replay.recency import RecencyReplay
from noeira_cli.replay.sequence import SequenceReplay
from noeira_cli.replay.uniform import UniformReplay
from noeira_cli.spaces.batches import as_vector
from noeira_cli.spaces.parts import ObservationGroups, groups_in

ENVS, STEP = 3, torch.tensor(0)
EVENTS = st.sampled_from(["goes on"] * 3 + ["terminates", "times out", "diverges"])
HISTORIES = st.lists(st.lists(EVENTS, min_size=ENVS, max_size=ENVS), min_size=1, max_size=14)


def numbered(first, events):
    """Transition x has the observation x, the action x + ¼, the reward x + ½ and the next observation −x."""
    x = first + torch.arange(len(events), dtype=torch.float32)
    terminated, going, valid = (torch.tensor([test(event) for event in events]) for test in TESTS)
    return Transitions(x[:, None], x[:, None] + 0.25, x + 0.5, -x[:, None], terminated, ~going, valid)


TESTS = "terminates".__eq__, "goes on".__eq__, "diverges".__ne__


def runs(history, span, capacity):
    """What should be held: from each first id, the ids that follow in its episode, and whether it terminated."""
    held = {}
    for start in range(len(history) - span + 1):
        for env in range(ENVS):
            ids, event = [], None
            for time in range(start, start + span):
                if history[time][env] == "diverges":
                    break
                ids.append(1 + ENVS * time + env)
                if (event := history[time][env]) != "goes on":
                    break
            if ids:
                held[ids[0]] = ids, event == "terminates"
    return dict(list(held.items())[-capacity:])


def fill(replay, history):
    torch.manual_seed(0)
    for time, events in enumerate(history):
        replay.add(numbered(1 + ENVS * time, events))
    return replay.sample(500, 0.9, STEP)[0]


@pytest.mark.parametrize("kind", [UniformReplay, PrioritisedReplay, RecencyReplay])
@given(HISTORIES, st.integers(1, 4), st.integers(ENVS, 12))
def test_n_step_transitions_stop_at_their_episodes_end(kind, history, n_step, capacity):
    replay = kind(Layout(ENVS, 1, 1), capacity, n_step)
    batch, expected = fill(replay, history), runs(history, n_step, capacity)
    assert sorted(replay.saved_tensors()[0][:, 0].tolist()) == list(expected)
    if expected:
        rows = torch.cat([field.reshape(500, 1) for field in batch[:5]], dim=1).unique(dim=0)
        wanted = [
            [x, x + 0.25, sum(0.9**k * (i + 0.5) for k, i in enumerate(ids)), -ids[-1], (not ended) * 0.9 ** len(ids)]
            for x, (ids, ended) in expected.items()
        ]
        np.testing.assert_allclose(rows, wanted, rtol=1e-5)


@given(HISTORIES, st.integers(1, 4), st.integers(ENVS, 12))
def test_a_sequence_never_crosses_an_episode(history, span, capacity):
    batch, expected = fill(SequenceReplay(Layout(ENVS, 1, 1, span), capacity), history), runs(history, span, capacity)
    firsts = batch.obs[:, 0].tolist()
    assert set(firsts) == (set(expected) or {0})
    for first, (ids, ended) in expected.items():
        steps = torch.cat([field[:, firsts.index(first)].view(span, 1) for field in batch[1:]], dim=1)
        wanted = [[i + 0.25, i + 0.5, -i, ended and i == ids[-1], 1] for i in ids]
        assert steps.tolist() == wanted + [[0] * 5] * (span - len(ids))


@pytest.mark.parametrize("sequences", [False, True])
@given(HISTORIES, st.integers(1, 4), st.integers(ENVS, 12))
def test_groups_come_back_as_their_flat_vector_would(sequences, history, span, capacity):
    groups = groups_in(ObservationGroups({"bytes": Box(0, 255, (2, 1), np.uint8), "float": Box(-9, 9, ())}))

    def grouped(x):
        return {"bytes": torch.stack([x.abs(), 2 * x.abs()], dim=1).to(torch.uint8), "float": x[:, 0]}

    def sampled(layout, convert):
        replay = SequenceReplay(layout, capacity) if sequences else UniformReplay(layout, capacity, span)
        torch.manual_seed(0)
        for time, events in enumerate(history):
            new = numbered(1 + ENVS * time, events)
            replay.add(new._replace(obs=convert(new.obs), next_obs=convert(new.next_obs)))
        return replay.sample(50, 0.9, STEP)[0]

    apart = sampled(Layout(ENVS, 3, 1, span, groups=groups), grouped)
    assert apart.obs["bytes"].dtype == apart.next_obs["bytes"].dtype == torch.uint8
    joined = apart._replace(obs=as_vector(apart.obs, groups), next_obs=as_vector(apart.next_obs, groups))
    flat = sampled(Layout(ENVS, 3, 1, span), lambda x: as_vector(grouped(x), groups))
    torch.testing.assert_close(joined, flat, atol=0, rtol=0)


def test_episodes_that_are_ended_from_outside_are_not_joined():
    replay = UniformReplay(Layout(1, 1, 1), 10, n_step=2)
    replay.add(numbered(1, ["goes on"]))
    replay.end_episodes()
    replay.add(numbered(2, ["goes on"]))
    assert replay.sample(1, 0.5, STEP)[0].next_obs.item() == -1


def test_sampling_is_uniform():
    torch.manual_seed(0)
    replay = UniformReplay(Layout(10, 1, 1), 100)
    replay.add(numbered(0, ["goes on"] * 10))
    counts = replay.sample(100_000, 0.9, STEP)[0].obs[:, 0].long().bincount()
    assert ((counts - 10_000) ** 2 / 10_000).sum() < 27.9  # chi-squared, 9 degrees of freedom, p = 0.001


@given(st.integers(1, 12), st.integers(ENVS, 20), st.integers(1, 40), st.floats(0.01, 1))
def test_recency_draws_each_age_by_the_area_under_its_weight(steps, capacity, horizon, floor):
    torch.manual_seed(0)
    replay = RecencyReplay(Layout(ENVS, 1, 1), capacity, horizon=horizon, floor=floor)
    for time in range(steps):
        replay.add(numbered(ENVS * time, ["goes on"] * ENVS))
    stored = min(ENVS * steps, capacity)
    ages = np.arange(stored)[:, None] + (np.arange(1000) + 0.5) / 1000
    weights = np.maximum(floor, 1 - ages / horizon).mean(1)
    drawn = ENVS * steps - 1 - replay.sample(40_000, 0.9, STEP)[0].obs[:, 0].long()
    np.testing.assert_allclose(drawn.bincount(minlength=stored) / 40_000, weights / weights.sum(), atol=0.01)


@given(st.sampled_from([1, 32, 33, 1500]), st.data())
def test_the_sum_tree_is_a_search_of_the_cumulative_sum(size, data):
    tree, leaves = SumTree(size), np.zeros(size, np.int64)
    changes = st.dictionaries(st.integers(0, size - 1), st.integers(0, 2**30), min_size=1, max_size=6)
    for change in [*data.draw(st.lists(changes, max_size=4)), {size // 2: 1}]:
        tree.put(torch.tensor(list(change)), torch.tensor(list(change.values())))
        leaves[list(change)] = list(change.values())
    shares = np.array([0, 1 - 2**-53, *data.draw(st.lists(st.floats(0, 1, exclude_max=True), max_size=9))])
    targets = np.minimum((shares * leaves.sum()).astype(np.int64), leaves.sum() - 1)
    assert tree.find(torch.tensor(shares)).tolist() == leaves.cumsum().searchsorted(targets, "right").tolist()


def test_priorities_set_the_chances_and_the_weights():
    torch.manual_seed(0)
    replay = PrioritisedReplay(Layout(4, 1, 1), 100, alpha=0.5, beta=[(0, 0.0), (100, 1.0)])
    replay.add(numbered(0, ["goes on"] * 4))
    replay.learn(torch.tensor([0, 1, 1, 2, 3]), {"td_error": torch.tensor([1.0, -4, 99, 9, 16])})
    replay.add(numbered(4, ["goes on", "diverges", "diverges", "diverges"]))
    priorities = torch.tensor([1, 2, 3, 4, 99**0.5])  # the newest has the highest that was seen
    batch, index = replay.sample(50_000, 0.9, torch.tensor(50))
    torch.testing.assert_close(index.bincount() / 50_000, priorities / priorities.sum(), atol=1e-3, rtol=0)
    torch.testing.assert_close(batch.weight, priorities[index] ** -0.5)
    assert torch.equal(batch.obs[:, 0], index.float())
