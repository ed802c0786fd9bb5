"""usage: noeira check-env env=custom env.task=my_task.py:MyTask [key=value ...]

Checks that a task would stay on the GPU, on a machine that need not have one. It
names the line of each host read, branch on a tensor, data-dependent shape, tensor
made without a device, and state that is not a buffer. It also checks shapes, dtypes,
finite values, seeding and masked resets. The status is 2 if it finds a fault.

A Gymnasium or PettingZoo environment always steps on the host. It is checked for what
reset and step return, for finite values, and for seeding.

It takes train's arguments.
"""

from noeira_cli.cli.flags import Parser, report_faults
from noeira_cli.errors import Printer

NUM_ENVS = 7
"""Differs from most tasks' other sizes, so that a wrong broadcast fails rather than passing by luck."""


def main(argv: list[str]) -> int:
    """Check the task and print every fault found."""
    flags, sources = Parser().read(argv)

    from noeira_cli.checks.behaviour import check_behaviour, check_hosted
    from noeira_cli.config.load import resolve
    from noeira_cli.config.validate import class_of
    from noeira_cli.envs.hosted.task import HostedTask
    from noeira_cli.envs.mujoco_task import MujocoTask
    from noeira_cli.envs.physics import backends
    from noeira_cli.errors import UsageError
    from noeira_cli.job.env import find_faults, reference_env
    from noeira_cli.runs.folder import env_label

    config = resolve(flags.arguments, sources)
    if issubclass(class_of("env", config), HostedTask):
        count = min(NUM_ENVS, config["env"]["num_envs"])
        if lines := [str(finding) for finding in check_hosted(lambda: reference_env(config, count), env_label(config))]:
            return report_faults(lines)
        print(f"No faults in {env_label(config)}: values that fit its spaces, finite values and sound seeding.")
        print("It steps on the host. To keep it on the GPU, write it as a Task.")
        return 0
    with Printer():
        env = reference_env(config, NUM_ENVS)
    task, name = env.task, type(env.task).__name__
    on_host = task.external and env.simulator.backend is None
    faults = [finding for finding in find_faults(env) if finding.fatal or not on_host]
    if not any(finding.fatal for finding in faults):
        faults += check_behaviour(lambda: reference_env(config, NUM_ENVS))
    lines = [str(finding) for finding in faults]
    if env.metric_sums.ignored_because:
        lines.append(env.metric_sums.ignored_because)
    physics = config["env"]["physics"]
    tried = backends.installed() if physics == "auto" else [backends.BACKENDS[physics]]
    refusals = []
    for backend in (one for one in tried if one.on_device and env.simulator.backend):
        try:
            if physics == "auto" and isinstance(task, MujocoTask):  # comparing steps takes a compile
                task.find_simulator().build_physics(backend, env.device)
            else:
                env.simulator.place_on(env.device, backend)
            break  # one back end for a GPU is enough
        except UsageError as error:
            refusals.append(f"{name}: {error}")
    else:
        lines += refusals
    if on_host:
        advice = "It trains, but to stay on the GPU write it as a Task."
        lines.append(f"{name}: it steps outside torch, on the host. {advice}")

    print(f"{name}: observations {env.observation_space}, actions {env.action_space}")
    if lines:
        return report_faults(lines)
    print("No faults: no host reads, fixed shapes, state in buffers, finite values, sound seeding and masked resets.")
    return 0
