"""usage: noeira list [--config-dir FOLDER]

Shows the environments, the agents that fit each, and the other groups' choices.
"""

import math

from noeira_cli.cli.flags import Parser
from noeira_cli.errors import SILENT, MissingError, Printer, UsageError
from noeira_cli.system.files import read_text


def main(argv: list[str]) -> int:
    """Print the tables."""
    flags, sources = Parser().read(argv)
    if flags.arguments:
        raise UsageError(f"noeira list takes no settings, but got {flags.arguments[0]!r}.")

    from noeira_cli.config.compose import compose
    from noeira_cli.config.sources import GROUPS
    from noeira_cli.config.validate import choices_where, class_of, to_plain, validate_section
    from noeira_cli.envs.multi_agent import MultiAgentTask
    from noeira_cli.job.env import reference_env
    from noeira_cli.job.learner import fitting_agents
    from noeira_cli.report.display import print_table

    def about(group: str, name: str) -> str:
        """Return the comment at the top of a config file, which describes it."""
        lines = read_text(sources.files(group)[name]).splitlines()
        return next((line[1:].strip() for line in lines[:2] if line.startswith("#") and "@package" not in line), "")

    rows = []
    for name in sources.files("env"):
        config = to_plain(compose([f"env={name}"], sources))
        try:
            config["env"] = validate_section("env", config)
            with Printer(SILENT):
                env = reference_env(config, 1)
        except MissingError:
            has_many = config["env"]["task"] != "???" and issubclass(class_of("env", config), MultiAgentTask)
            agents = choices_where("agent", lambda agent: agent.many_agents) if has_many else ["any"]
            rows.append([name, "", "", " ".join(agents), about("env", name)])
            continue
        size = env.observation_size if env.observation_groups else env.obs.shape[-1]
        count = math.prod(env.sampler.choices) if env.discrete else env.random_action().shape[-1]
        actions = f"{count} choices" if env.discrete else f"{count} reals"
        rows.append([name, str(size), actions, " ".join(fitting_agents(env)), about("env", name)])
        env.close()
    print_table(["env=", "obs", "actions", "agents", ""], rows)
    print()
    for group in GROUPS[1:]:
        print_table([f"{group}=", ""], [[name, about(group, name)] for name in sources.files(group)])
        print()
    return 0
