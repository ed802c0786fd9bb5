agent.actor_bc: {distribution: log, min: 1e-3, max: 1}
agent.critic_bc: {distribution: log, min: 1e-3, max: 1}
