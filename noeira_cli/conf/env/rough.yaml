# The joystick task on terrain, with higher steps, a trunk that may tilt, and a height scan for the actor.
defaults:
  - joystick
  - _self_

name: rough
task: noeira_cli.envs.tasks.joystick.Joystick
terrain: [stairs, slopes, stairs, boxes, stairs, bumps]  # stairs take the most practice
mirror: true
step_height: 0.13
action_scale: 1.0  # a leg that is already bent on a stair must still lift its foot
push_seconds: [[2_000_000, 2.5], [2_400_000, 5.0]]  # more pushes than at the end, to learn to catch a stumble
forward_speed: [-0.4, 1.0]
sideways_speed: [-0.3, 0.3]
observations:
  height_scan: actor
rewards:
  alive: 3.0
  speed_error: -3.0
  yaw_error: -0.7
  gait: 2.0
  clearance: [[300_000, 5.0], [700_000, 3.5]]
  march: [[300_000, 1.5], [700_000, 0.3]]
  pose: 0.6
  tilt: -1.0
  height: -5.0
  bounce: -0.2
  splay: -1.0
  action_rate: -0.15
  landing: -0.05
reward_floor: null
