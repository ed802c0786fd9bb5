# A parallel PettingZoo environment: env.entry_point=module:parallel_env
name: pettingzoo
task: noeira_cli.envs.pettingzoo_task.PettingZooTask
num_envs: 8
physics: auto
max_episode_steps: null  # it ends itself. One with no max_cycles is cut at 1,000
entry_point: ???
kwargs: {}  # for the entry point
wrappers: []  # innermost first, as in [{supersuit.frame_stack_v1: {stack_size: 4}}]
workers: 0  # subprocesses that share the environments; 0: they step in this process
info_keys: []  # numbers in the agents' info, whose mean to log as task/NAME
# score_wrapped: true  # report the reward that the wrappers give, rather than the environment's own
