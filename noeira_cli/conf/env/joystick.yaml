# A legged robot follows velocity commands: env.model=scene.xml or menagerie:NAME
name: joystick
task: noeira_cli.envs.tasks.joystick.Joystick
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 500
model: null  # null: noeira's own quadruped
preset: auto  # a robot's settings in preset/; auto: those named as the model's folder is; null: none

# null: found from the model, and printed
body: null  # the trunk
keyframe: null  # the home pose; qpos0 for the model's own
forward: null  # the way that it faces at home: +x, -x, +y, -y or [x, y]
feet: null  # a list of geoms or bodies

control_period: 0.02  # seconds
timestep: null  # of the physics, rounded to divide the control period; null: the model's
simplify: true  # only the feet collide, no dry friction, an implicit integrator: each unless the robot would fall
rough_height: 0.0  # metres; above 0, the floor has bumps this high

# A number, or one for each part of a joint's name, as in {default: 75, ankle: 20}; null: the model's
kp: null
kd: null
joint_damping: null
action_scale: 0.75  # radians each way from home, within the joint's limits
action_delay: [0.0, 0.02]  # seconds, drawn for each episode
noise:  # uniform, within ± these
  angular_velocity: 0.2
  gravity: 0.05
  joint_offsets: 0.03
  joint_speeds: 1.5

forward_speed: [-1.0, 1.0]  # m/s
sideways_speed: [-0.5, 0.5]  # m/s, to the left
turning_rate: [-1.0, 1.0]  # rad/s, to the left
command: null  # [forward, sideways, turning] holds one command instead
command_seconds: 5.0  # the mean time between commands
push_speed: 0.5  # m/s, along each of x and y
push_seconds: 5.0  # the mean time between pushes
gait_frequency: 2.0  # strides a second
step_height: 0.06  # metres
max_tilt: 1.2  # radians; beyond this, or below 40% of its height, it has fallen
reset_noise_scale: 0.1

rewards:  # the weight of each term
  speed: 2.0
  turning: 1.0
  gait: 2.5
  pose: 0.3
  tilt: -5.0
  height: -20.0
  bounce: -0.5
  wobble: -0.03
  action_rate: -0.6  # with much less, policies chatter on a robot whose delay is short
  torque: 0.0
  joint_limits: -1.0
  landing: -0.1
reward_floor: 0.0  # the least that a step pays, so that falling is no escape; null: no floor

randomize:  # as shares of the model's values
  mass: [0.9, 1.1]
  trunk_mass: [0.8, 1.25]
  com: [-0.03, 0.03]  # metres
  armature: [0.6, 1.4]
  friction: [0.5, 1.25]
  gains: [0.9, 1.1]
