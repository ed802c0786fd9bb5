# A parallel PettingZoo environment: env.entry_point=module:parallel_env
name: pettingzoo
task: noeira_cli.envs.pettingzoo_task.PettingZooTask
num_envs: 8
physics: auto
max_episode_steps: null  # the environment's max_cycles, or else 1,000
entry_point: ???
kwargs: {}  # for the entry point
wrappers: []  # innermost first, as in [{supersuit.frame_stack_v1: {stack_size: 4}}]
workers: 0  # subprocesses that share the environments; 0: they step in this process
info_keys: []  # numbers in the agents' info, whose mean to log as task/NAME
