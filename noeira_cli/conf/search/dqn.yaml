agent.critic_lr: {distribution: log, min: 3e-5, max: 3e-3}
agent.gamma: {distribution: logit, min: 0.9, max: 0.999}
agent.batch_size: {distribution: pow2, min: 32, max: 256}
agent.target_every: {distribution: pow2, min: 32, max: 1024}
agent.double: {distribution: choice, values: [false, true]}
replay.n_step: {distribution: integer, min: 1, max: 5}
