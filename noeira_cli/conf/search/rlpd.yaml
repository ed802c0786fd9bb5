agent.actor_lr: {distribution: log, min: 3e-5, max: 3e-3}
agent.critic_lr: {distribution: log, min: 3e-5, max: 3e-3}
agent.alpha_lr: {distribution: log, min: 3e-5, max: 3e-3}
agent.gamma: {distribution: logit, min: 0.9, max: 0.999}
agent.tau: {distribution: log, min: 0.002, max: 0.05}
agent.batch_size: {distribution: pow2, min: 64, max: 512}
