# Any Gymnasium environment: env.id=Acrobot-v1, or env.entry_point=my_file.py:MyEnv
name: gymnasium
task: noeira_cli.envs.gymnasium_task.GymnasiumTask
num_envs: 8
physics: auto
max_episode_steps: null  # the environment's own limit, or else 1,000. It counts the steps beneath env.wrappers
id: null
entry_point: null  # a class or a factory, as file.py:name or module:name
kwargs: {}  # for gymnasium.make, or for the entry point
wrappers: []  # innermost first, as in [ClipAction, {FrameStackObservation: {stack_size: 4}}, my_file.py:MyWrapper]
workers: 0  # subprocesses that share the environments; 0: they step in this process
info_keys: []  # numbers in info to log as task/NAME
images: true  # keep pictures as bytes, rather than flatten them to float32
# score_wrapped: true  # report the reward that the wrappers give, rather than the environment's own
