import csv
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support import NOEIRA, ROOT

SMALL = "total_steps=96 trainer.eval_every=32 trainer.learning_starts=32 trainer.updates_per_step=1 network.hidden=[8]"
SMALL += " env.max_episode_steps=9 trainer.eval_episodes=2 trainer.compile=false logger=none device=cpu"


@pytest.mark.slow
def test_the_tutorial_runs_as_written_at_a_tiny_size():
    text = (ROOT / "docs/tutorial.md").read_text()
    Path("cautious.py").write_text(re.search(r"```python\n(.*?)```", text, re.S)[1])
    shrunk = f'noeira() {{ if [ "$1" = train ]; then set -- "$@" {SMALL}; fi; {shlex.join(NOEIRA)} "$@"; }}\n'
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).replace("seed=0,1,2", "seed=0,1")
    result = subprocess.run(["bash", "-ef", "-c", shrunk + commands], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    assert "warning" not in result.stderr
    assert re.search(r"^fine-tuned +2 ", result.stdout, re.M)
    with open("table.csv") as file:
        cells = {(row["env"], row["group"], row["seeds"]) for row in csv.DictReader(file)}
    assert cells == {
        (env, f"agent={name}", "2") for env in ("pendulum", "inverted_pendulum") for name in ("sac", "cautious")
    }
    assert "normalised IQM" in Path("table.tex").read_text()
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
