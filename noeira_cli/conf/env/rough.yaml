# The joystick task on terrain, with higher steps, a trunk that may tilt, and a height scan for the actor.
defaults:
  - joystick
  - _self_

name: rough
task: noeira_cli.envs.tasks.joystick.Joystick
terrain: [stairs, slopes, stairs, boxes, stairs, bumps]  # stairs take the most practice
mirror: true
step_height: 0.12
forward_speed: [-0.4, 1.0]
sideways_speed: [-0.3, 0.3]
# A robot that falls before it has a gait learns to crouch and shuffle. So pushes wait, and its pose counts for much.
push_speed: [[400_000, 0.0], [1_000_000, 0.5]]
push_seconds: [[2_400_000, 2.5], [3_000_000, 5.0]]
observations:
  height_scan: actor
rewards:
  alive: [[400_000, 2.0], [1_000_000, 3.5]]
  speed_error: [[200_000, -1.5], [600_000, -3.0]]
  yaw_error: -0.7
  gait: 2.0
  clearance: [[300_000, 6.0], [700_000, 3.5]]
  march: [[300_000, 1.5], [700_000, 0.3]]
  stray: [[300_000, -0.8], [1_000_000, -0.3]]
  tilt: [[300_000, -5.0], [1_000_000, -1.0]]
  height: -5.0
  bounce: -0.2
  splay: -1.0
  action_rate: -0.25
  landing: -0.05
reward_floor: null
