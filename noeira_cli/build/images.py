"""Chooses `network=cnn` for a task with pictures."""

from noeira_cli.config.sources import Sources
from noeira_cli.config.tuned import CNN_FOR_IMAGES
from noeira_cli.config.validate import Config, built_in_class, class_of, validate_section
from noeira_cli.envs import spaces
from noeira_cli.envs.env import Env
from noeira_cli.envs.images import is_picture
from noeira_cli.envs.leaves import leaves_of
from noeira_cli.envs.multi_agent import MultiAgentEnv
from noeira_cli.report.display import Display
from noeira_cli.yaml_files import read_literal


def choose_network(config: Config, env: Env, display: Display) -> None:
    """Replace the agent's default MLP with a CNN, in the config itself, if a new run's observations hold pictures."""
    network, agent = config["network"], config["agent"]
    seen = [env.task.own_observation_space or spaces.seen_by_actor(env.observation_space)]
    seen = [group.observation_space for group in env.groups.values()] if isinstance(env, MultiAgentEnv) else seen
    if not all(any(is_picture(leaf.space) for leaf in leaves_of(space)) for space in seen):
        network.pop(CNN_FOR_IMAGES, None)
        return
    if (
        config["resume"]
        or not network.get(CNN_FOR_IMAGES, True)
        or network["_target_"] == built_in_class("network", "cnn")
    ):
        return
    is_default = network["_target_"] == built_in_class("network", "mlp") and network["name"] in Sources().files(
        "network"
    )
    if not (is_default and agent["_target_"].startswith("noeira_cli.") and class_of("agent", config).reads_images):
        display.note(f"network: {network['name']}, on flattened images (network=cnn is for ppo, dqn and sac)")
        return
    files = Sources().files("network")
    defaults, cnn = read_literal(files["mlp"]) | read_literal(files[network["name"]]), read_literal(files["cnn"])
    changed = {key: value for key, value in network.items() if key in cnn and value != defaults[key]}
    network.clear()
    network |= validate_section("network", config | {"network": cnn | changed})
    display.note("network: cnn (chosen because the observation holds images; network=mlp flattens them)")
