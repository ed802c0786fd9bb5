# An arm picks up a cube and holds it at a goal: env.model=scene.xml or menagerie:NAME
defaults:
  - reach
  - _self_

name: lift
task: noeira_cli.envs.tasks.lift.Lift
max_episode_steps: 100
object: null  # the body to lift; null: the scene's only loose one, or else a cube that is added
cube_size: 0.04  # metres
cube_mass: 0.03  # kilograms
object_yaw: [-0.785, 0.785]  # radians. It starts on the table, within ahead and sideways
# The share of training episodes that start with the hand over the object, or holding it. Evaluation has none.
easy_starts: [[150_000, 0.6], [400_000, 0.15]]
success_distance: 0.05
goal_height: [0.2, 0.4]

noise:
  object_offset: 0.002
observations:
  grip_axes: actor
  gripper: actor
  object_offset: actor
  object_axes: actor
endings:
  lost: true
rewards:
  approach: 1.0
  open: 0.5
  grasp: 0.5
  raised: 2.0
  near: 4.0
  precise: 2.0
  fingers_down: 0.3
  pose: 0.3
randomize:
  friction: [0.7, 1.25]
