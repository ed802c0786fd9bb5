# The latest batch, for PPO. The agent's settings give its size.
name: rollout
_target_: noeira_cli.replay.rollout.Rollout
