agent.alpha: {distribution: log, min: 0.1, max: 30}
agent.critic_lr: {distribution: log, min: 3e-5, max: 3e-3}
