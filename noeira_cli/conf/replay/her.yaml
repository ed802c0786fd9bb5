# Hindsight goals, for observations with an achieved_goal and a desired_goal.
name: her
_target_: noeira_cli.replay.hindsight.HindsightReplay
capacity: 1_000_000
goals: 4  # relabelled transitions for each real one
strategy: future  # or final: which of the episode's later states gives the goal
reward: null  # file.py:function, in torch, from (achieved, desired) to rewards; null: the environment's compute_reward
