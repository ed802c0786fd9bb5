"""Chooses `network=cnn` for a task with pictures, and tells small pictures from grids of codes."""

from collections.abc import Iterator, Sequence

import torch
from gymnasium import Space
from torch import Tensor

from noeira_cli.config.sources import Sources
from noeira_cli.config.tuned import CNN_FOR_IMAGES
from noeira_cli.config.validate import Config, built_in_class, class_of, validate_section
from noeira_cli.envs import spaces
from noeira_cli.envs.env import Env
from noeira_cli.envs.images import images_in, is_picture
from noeira_cli.envs.leaves import leaves_of
from noeira_cli.envs.multi_agent import MultiAgentEnv
from noeira_cli.errors import UsageError
from noeira_cli.inputs import Image
from noeira_cli.networks.cnn import CNN
from noeira_cli.observations import as_vector
from noeira_cli.randomness import stream
from noeira_cli.report.display import Display
from noeira_cli.training.learners.base import Learner
from noeira_cli.training.learners.team import TeamLearner
from noeira_cli.yaml_files import read_literal

_GRID_SIDE, _CODE_SHARE, _TRIAL_STEPS = 36, 0.25, 64
"""An image is a grid of codes if it is narrower than this, and stays within this share of its bound for so long."""


def choose_network(config: Config, env: Env, display: Display) -> None:
    """Replace the agent's default MLP with a CNN, in the config itself, if a new run's observations hold pictures."""
    network, agent = config["network"], config["agent"]
    seen = [env.task.own_observation_space or spaces.seen_by_actor(env.observation_space)]
    seen = [group.observation_space for group in env.groups.values()] if isinstance(env, MultiAgentEnv) else seen
    if network["_target_"] == built_in_class("network", "cnn") and not any(map(images_in, seen)):
        _refuse_vectors(config, seen[0])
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


def _refuse_vectors(config: Config, space: Space) -> None:
    """Name the setting that selected the CNN, if one that only it has did."""
    files, network = Sources().files("network"), config["network"]
    cnn, mlp = read_literal(files["cnn"]), read_literal(files["mlp"])
    if given := [key for key, default in cnn.items() if key not in mlp and network.get(key, default) != default]:
        fix = "Drop it."
        if "frame_stack" in given:
            stack = f"env.wrappers=[{{FrameStackObservation:{{stack_size:{network['frame_stack']}}}}}]"
            hosted = config["env"].get("task") == built_in_class("env", "gymnasium")
            fix += f" For a memory of vectors, use {f'{stack} or ' * hosted}agent=ppo agent.use_rnn=true."
        key = "frame_stack" if "frame_stack" in given else given[0]
        raise UsageError(f"network.{key} is for images, and the observation is {space}. {fix}")


def fit_pixel_scales(config: Config, learner: Learner, spare: Env, display: Display) -> None:
    """Scale each grid of codes by the highest that `spare` shows. Weights that are loaded bring their own scales."""
    if config["resume"] or config.get("init_from"):
        return
    sides = learner.lineup.sides.values() if isinstance(learner, TeamLearner) else [None]
    for side, agent in zip(sides, learner.agents(), strict=True):
        if (encoder := agent.image_encoder()) is None:
            continue
        for number, image in enumerate(encoder.layout.images):
            if highest := _highest_code(image, spare, None if side is None else list(side.ids)):
                for cnn in (module for module in agent.modules() if isinstance(module, CNN)):  # targets too
                    cnn.pixel_scales[number] = 1 / highest
                display.note(
                    f"images: {image.name} is taken for a grid of codes, and divided by {highest}, the highest seen, "
                    f"rather than by its bound of {1 / image.scale:.0f}"
                )


def _highest_code(image: Image, spare: Env, agents: Sequence[int] | None) -> int:
    """The highest value in a small image that holds only small whole numbers. 0 for any other image."""
    most, highest = _CODE_SHARE / image.scale, 0
    if min(image.axes[1:3]) >= _GRID_SIDE or most < 1:
        return 0
    with stream(0, "grid of codes"):
        for obs in _random_play(spare):
            values = (obs if agents is None else obs[:, agents])[..., image.start : image.start + image.size].abs()
            if values.max() > most or not torch.equal(values, values.round()):
                return 0
            highest = max(highest, int(values.max()))
    return highest


def _random_play(env: Env) -> Iterator[Tensor]:
    yield as_vector(env.reset(0), env.observation_groups)
    for _ in range(_TRIAL_STEPS):
        yield as_vector(env.step(env.random_action()).obs, env.observation_groups)
