agent.learning_rate: {distribution: log, min: 3e-5, max: 1e-2}
agent.gamma: {distribution: logit, min: 0.9, max: 0.999}
agent.gae_lambda: {distribution: logit, min: 0.6, max: 0.995}
agent.clip_coef: {distribution: uniform, min: 0.05, max: 0.4}
agent.ent_coef: {distribution: log, min: 1e-5, max: 0.05}
agent.update_epochs: {distribution: integer, min: 1, max: 12}
agent.bptt_horizon: {distribution: pow2, min: 16, max: 128}
