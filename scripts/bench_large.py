"""The speed of the heaviest agents at their published sizes, eager or compiled, as `noeira autotune` measures it."""

import argparse

from noeira_cli import load_config
from noeira_cli.config.validate import to_plain, validate
from noeira_cli.studies.autotune import probe

AGENTS = ["agent=redq", "agent=tdmpc2 network=tdmpc2_1m", "agent=tdmpc2 network=tdmpc2_5m"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="further settings, such as trainer.compile=true")
    settings = ["env.num_envs=4", "replay.capacity=100_000", "trainer.compile=false", *parser.parse_args().settings]
    print("| Steps a second | `half_cheetah` | `humanoid` |\n|---|--:|--:|")
    for agent in AGENTS:
        configs = (load_config([f"env={env}", *agent.split(), *settings]) for env in ("half_cheetah", "humanoid"))
        readings = [probe(validate(to_plain(config)), seconds=900, memory_cap=8e9) for config in configs]
        print(f"| `{agent}` |", *(f"{r.failure or f'{r.steps_per_second:.1f}'} |" for r in readings), flush=True)
