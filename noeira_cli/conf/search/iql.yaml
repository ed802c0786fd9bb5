agent.expectile: {distribution: logit, min: 0.5, max: 0.95}
agent.beta: {distribution: log, min: 0.5, max: 10}
agent.critic_lr: {distribution: log, min: 3e-5, max: 3e-3}
