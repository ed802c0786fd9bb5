# An arm brings its hand to a goal: env.model=scene.xml or menagerie:NAME
name: reach
task: noeira_cli.envs.tasks.reach.Reach
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 75
model: null  # null: noeira's own arm
preset: auto

gripper: null  # the hand, or a site on it; null: found from the model, and printed
keyframe: null  # the home pose; qpos0 for the model's own
home: null  # moves joints from the keyframe, by parts of their names: {elbow: 1.2}
control_period: 0.04  # seconds
timestep: null  # of the physics, rounded to divide the control period; null: the model's
simplify: true  # of the arm only the hand collides, with no dry friction and an implicit integrator

# These, and the keys from curriculum_steps on, work as in joystick.yaml.
kp: null
kd: null
joint_damping: null
action_scale: 0.05  # radians a step
action_mode: change
hold: []

success_distance: 0.02  # metres from the goal, at an episode's last step
# Where goals lie, as shares of the arm's length: from its base the way that it points at home, and up from the table
ahead: [0.35, 0.65]
sideways: [-0.2, 0.2]
goal_height: [0.1, 0.5]

curriculum_steps: 500_000
action_delay: [0.0, 0.02]
noise:
  joint_offsets: 0.002
  joint_speeds: 0.05
push_speed: 0.0  # of each joint in reach, and of the object in lift
push_seconds: 2.0
reset_noise_scale: 0.05

observations:  # there are also last_action and grip_axes
  joint_offsets: actor
  joint_speeds: actor
  servo_errors: actor
  grip_position: actor
  goal_offset: actor
endings: {}
events:
  push: step
rewards:  # there are also alive, fingers_down, torque and joint_limits
  near: 1.0
  precise: 1.0
  pose: 0.1
  action_rate: -10.0
reward_floor: null

randomize:
  mass: [0.9, 1.1]
  gains: [0.9, 1.1]
