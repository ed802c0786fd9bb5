"""usage: noeira check-agent agent._target_=my_agent.py:MyAgent [key=value ...]

Checks on a small run, on the CPU, that an agent can be compiled and resumed:

  no host read     its methods never read a tensor's value, or branch on one
  traced = eager   the traced program computes what its Python does, step after step
  exact resume     a checkpoint holds all of its state

It takes train's arguments. With no env=, it uses pendulum or cartpole. The status is 2 if it finds a fault.
"""

from noeira_cli.cli.flags import Parser, report_faults


def main(argv: list[str]) -> int:
    """Run the checks and print every fault found."""
    flags, sources = Parser().read(argv)

    from noeira_cli.studies.agent_checks import check_agent, small_job

    config = small_job(flags.arguments, sources)
    print(f"{config['agent']['name']} on {config['env']['name']}, with {config['env']['num_envs']} environments")
    faults, metrics = check_agent(config)
    if faults:
        return report_faults(faults)
    print(f"It logs {', '.join(metrics) or 'nothing'}.")
    print("No faults: no host reads, traced equals eager, and it resumes exactly.")
    return 0
