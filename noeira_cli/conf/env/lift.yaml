# An arm picks up a cube and holds it at a goal: env.model=scene.xml or menagerie:NAME
defaults:
  - reach
  - _self_

name: lift
task: noeira_cli.envs.tasks.lift.Lift
max_episode_steps: 100
object: null  # the body to lift; null: the scene's only loose one, or else a cube that is added
cube_size: 0.04  # metres
cube_mass: 0.05  # kilograms
object_yaw: [-0.785, 0.785]  # radians. It starts on the table, within ahead and sideways
easy_starts: 0.6  # the share of training episodes that start with the hand over the object, or holding it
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
  grasp: 0.5
  near: 2.0
  fingers_down: 0.3
randomize:
  friction: [0.7, 1.25]
