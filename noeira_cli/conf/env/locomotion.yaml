# Any robot: env.model=robot.xml
name: locomotion
task: noeira_cli.envs.tasks.locomotion.Locomotion
num_envs: 32
physics: auto  # mujoco, warp, mjx, or auto: Warp or MJX on a GPU, with thousands of environments and few cores
max_episode_steps: 1000
terminate_when_unhealthy: true
model: ???  # an MJCF file, or menagerie:NAME
version: 2  # 1: the automatic choices that older runs were trained with
body: null  # the main body; null: that of the travelling robot with the most actuators
keyframe: null  # the home pose, or qpos0 for the model's own; null: home, stand, or the tallest
forward: null  # +x, -x, +y, -y or [x, y]; null: the way that the main body's x axis points at home
frame_skip: null  # null: about 50 control steps a second
action_scale: null  # share of each control range, one number or a list; null: 1 for motors, 0.5 for servos
forward_reward_weight: 1.0  # per m/s forward
ctrl_cost_weight: 0.1  # times the mean square of the actions, each from the home action and scaled to ±1
healthy_reward: 0.5
healthy_z_range: null  # metres above the ground; null: 0.3 to 2 times the settled height
healthy_tilt: 1.0  # radians away from the home orientation's up
reset_noise_scale: 0.02
# It also takes the keys of joystick.yaml that choose terms, and those for noise, delay, pushes and curricula.
