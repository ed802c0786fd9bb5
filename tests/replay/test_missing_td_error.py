"""Only prioritised replay needs an agent's `td_error`."""

from pathlib import Path

import pytest
from support import hosted, tiny

AGENT = """from noeira_cli.agents.dqn import DQN
class Mine(DQN):
    def update(self, batch, step, actor_turn=True):
        logged = super().update(batch, step, actor_turn)
        error = logged.pop("td_error")
        return logged | {returned}
"""


def job(returned, *more):
    Path("mine.py").write_text(AGENT.format(returned=returned))
    return tiny(*more, "agent._target_=mine.py:Mine", "total_steps=48", agent="dqn")


@pytest.mark.parametrize(("returned", "found"), [("{}", "none"), ("{'td_error': error.mean()}", "one of shape []")])
def test_prioritised_replay_says_what_it_lacks(cli, returned, found):
    status, _, err = cli("train", *job(returned, "replay=prioritised"))
    assert status == 2
    assert 'replay=prioritised needs a "td_error" of shape [16]' in err and f"it gave {found}." in err


def test_a_uniform_replay_of_frames_does_without(cli):
    assert cli("train", *job("{}", *hosted("Screen"), "network=cnn"))[0] == 0
