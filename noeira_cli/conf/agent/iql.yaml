# Implicit Q-learning, which learns continuous actions from a dataset.
name: iql
_target_: noeira_cli.agents.iql.IQL
actor_lr: 3e-4
anneal_lr: true  # with a dataset: the actor's, along a cosine over total_steps, unless it is a schedule
critic_lr: 3e-4  # the value's too
gamma: 0.99
tau: 0.005
batch_size: 256
expectile: 0.7  # 0.5 learns the data's own value, and nearer 1 that of its best actions
beta: 3.0  # an action is cloned with the weight exp(beta x advantage)
max_weight: 100.0
critics: 2
scale_rewards: true  # so that the data's best and worst episodes are 1 a step apart
