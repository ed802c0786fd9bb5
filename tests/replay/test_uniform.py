from collections import deque

import torch
from hypothesis import given
from hypothesis import strategies as st

from noeira_cli.replay.uniform import Batch, UniformReplay


def numbered(ids):
    x = torch.tensor(ids, dtype=torch.float32)
    return Batch(torch.stack([x, -x], 1), x[:, None] + 0.25, x + 0.5, torch.stack([2 * x, 3 * x], 1), x % 2 == 0)


@given(st.integers(4, 12), st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=12))
def test_it_holds_what_a_deque_would_and_samples_nothing_else(capacity, masks):
    torch.manual_seed(0)
    replay, model = UniformReplay(2, 1, capacity), deque(maxlen=capacity)
    for index, keep in enumerate(masks):
        ids = list(range(4 * index + 1, 4 * index + 5))
        replay.add(numbered(ids), torch.tensor(keep))
        model.extend(number for number, kept in zip(ids, keep, strict=True) if kept)
        assert sorted(replay.filled()[:, 0].tolist()) == list(model)
        if model:
            batch = replay.sample(400)
            assert set(batch.obs[:, 0].tolist()) == set(model)
            for field, expected in zip(batch, numbered(batch.obs[:, 0].tolist()), strict=True):
                assert torch.equal(field, expected.float())


def test_sampling_is_uniform():
    torch.manual_seed(0)
    replay = UniformReplay(2, 1, 100)
    replay.add(numbered(range(10)), torch.ones(10, dtype=torch.bool))
    counts = replay.sample(100_000).obs[:, 0].long().bincount()
    assert ((counts - 10_000) ** 2 / 10_000).sum() < 27.9  # chi-squared, 9 degrees of freedom, p = 0.001
