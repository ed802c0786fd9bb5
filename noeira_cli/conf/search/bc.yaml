agent.actor_lr: {distribution: log, min: 3e-5, max: 3e-3}
agent.batch_size: {distribution: pow2, min: 64, max: 1024}
