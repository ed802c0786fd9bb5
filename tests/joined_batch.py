"""Run by two ranks. Each learns from half of the same data, and the first then learns from all of it alone."""

import contextlib

import torch
import torch.distributed as dist
from support import make_engine, tiny

from noeira_cli.networks import replicas
from noeira_cli.replay.uniform import Batch

SIZE, randn = 16, torch.randn


def learn(name, part):
    """`part` picks this process's rows, of the data and of the noise alike."""
    count, ppo = len(range(SIZE)[part]), name == "ppo"
    more = [f"agent.minibatch_size={6 * count}", "total_steps=1", "agent.anneal_lr=false"] if ppo else []
    engine = make_engine(tiny(f"env.num_envs={count}", "network.normalize_obs=true", *more, agent=name))
    learner, agent = engine.learner, engine.learner.agent
    torch.manual_seed(0)
    torch.randn = lambda shape, **_: randn(SIZE, *shape[1:])[part]
    obs_size, action_size = agent.layout.observation_size, agent.layout.action_size
    agent.normaliser.observe(randn(SIZE, obs_size)[part], (torch.arange(SIZE) > 2)[part])
    if name == "flashsac":
        memory = torch.zeros(count, agent.layout.memory_size)
        agent.observe(9 * randn(SIZE)[part] ** 5, (torch.arange(SIZE) > 2)[part], memory)
    if ppo:
        learner.replay.obs.copy_(randn(SIZE, 6, obs_size)[part])
        record = learner.replay.fields(learner.replay.records)
        for field in record[1:5]:
            field.copy_(0.1 * randn(SIZE, 6)[part] - 0.7)
        for field, share in ((record.action, 0.5), (record.done, 0.2), (record.valid, 0.7)):
            field.copy_((torch.rand(SIZE, *field.shape[1:]) < share)[part])
        engine.learn(5, 0)
    for _ in range(0 if ppo else 3):
        fields = [randn(SIZE, *shape)[part] for shape in ((obs_size,), (action_size,), (), (obs_size,), ())]
        with learner.learning():
            agent.update(Batch(fields[0], fields[1].sign().clamp(min=0), *fields[2:]), learner.step)
    torch.randn = randn
    return dict(agent.state_dict())


def save(file, part, sharing):
    with sharing:
        torch.save({name: learn(name, part) for name in ("sac", "crossq", "flashsac", "td3", "dqn", "ppo")}, file)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    save(f"rank{rank}.pt", slice(rank, None, 2), replicas.sharing(dist.group.WORLD))
    dist.destroy_process_group()
    if rank == 0:
        save("alone.pt", slice(None), contextlib.nullcontext())
