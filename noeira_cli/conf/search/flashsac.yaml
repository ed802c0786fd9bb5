agent.lr: {distribution: log, min: 1e-4, max: 3e-3}
agent.gamma: {distribution: logit, min: 0.9, max: 0.999}
agent.tau: {distribution: log, min: 3e-3, max: 5e-2}
agent.batch_size: {distribution: pow2, min: 64, max: 512}
agent.target_std: {distribution: log, min: 0.05, max: 0.3}
