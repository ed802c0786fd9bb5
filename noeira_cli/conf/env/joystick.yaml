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
home: null  # moves joints from the keyframe, by parts of their names: {knee: 0.6}

control_period: 0.02  # seconds
timestep: null  # of the physics, rounded to divide the control period; null: the model's
simplify: true  # only the feet collide, no dry friction, an implicit integrator: each unless the robot would fall
gait_frequency: 2.0  # strides a second
step_height: 0.06  # metres
march_in_place: false  # whether the gait goes on under a command to stand
max_tilt: 1.2  # radians; beyond this, or below 40% of its height, it has fallen
mirror: false  # train on each step's mirror image too

terrain: null  # stairs, slopes, boxes, bumps, a list of those, or all
terrain_rows: 5  # they rise evenly to the four sizes below
terrain_seed: 0
stair_height: 0.12  # metres
slope_degrees: 20.0
box_height: 0.12
bump_height: 0.1
rough_height: 0.0  # metres; above 0, the whole floor has bumps this high, with no rows
spread: auto  # metres from home or from a tile's middle at which robots may start; auto: all over uneven ground
scan_size: [0.8, 0.4]  # metres, lengthwise and across, with a point every 10 cm

# A number, or one for each part of a joint's name, as in {default: 75, ankle: 20}; null: the model's
kp: null
kd: null
joint_damping: null
action_scale: 0.75  # radians each way from home, within the joint's limits
action_mode: target  # or change: an action, within action_scale, is added to the last target
hold: []  # parts of the names of joints that stay at home, and out of the action

# From here on, a weight or a range may be a schedule, [[STEP, VALUE], ...], or [curriculum, EASY, HARD].
curriculum_steps: 500_000  # the steps of successful episodes that take a curriculum from easy to hard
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
reset_noise_scale: 0.1

observations:  # who sees each: actor (and the critic too), critic, or null. There is also velocity
  angular_velocity: actor
  gravity: actor
  joint_offsets: actor
  joint_speeds: actor
  last_action: actor
  command: actor
  clock: actor
  truth: critic
  height_scan: auto  # auto: the critic, on env.terrain
endings:
  fell: true
events:  # when each runs: at an episode's start, at every step, or once in so many seconds; null: never
  push: step
rewards:  # the weight of each term. envs/tasks/joystick_terms.py has these and more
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
