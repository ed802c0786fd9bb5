agent.learning_rate: {distribution: log, min: 1e-4, max: 2e-3}
agent.tau: {distribution: log, min: 0.002, max: 0.05}
agent.horizon: {distribution: integer, min: 2, max: 5}
agent.entropy_coef: {distribution: log, min: 1e-5, max: 1e-2}
agent.temperature: {distribution: log, min: 0.1, max: 2.0}
