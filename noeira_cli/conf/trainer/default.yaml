# Evaluates every 10,000 steps, and compiles when the run is long enough.
updates_per_step: ${env.num_envs}  # updates after each step of all environments
update_ratio: null  # or, in its place, updates for each transition, such as 0.25 or 20
dataset_share: null  # of each batch, with dataset=. Below 1, the agent also collects; null: 1, or 0.5 for rlpd
learning_starts: 10_000  # random actions, and no updates, until this step
log_every: 1_000
eval_every: 10_000  # 0: only at the end
eval_episodes: 10
eval_workers: auto  # processes that evaluate beside training; 0: training waits; auto: where cores are free
best_by: eval_return  # the metric that picks best.pt, such as success_rate; -NAME takes the lowest
keep_every: 0  # also keep checkpoints/step-STEP.pt; 0: never
video_every: 0  # film an episode into videos/; 0: never
action_masks: true  # false: ignore the environment's
checkpoint_every: auto  # 20,000, or longer if saving would take over 1.5% of the time; 0: only at the end
compile: auto  # true, false, or auto: when the run is long enough to repay it, and on a resume as before
compile_mode: default  # for a GPU: torch.compile's modes, such as max-autotune
kernels: auto  # what compiles for a GPU: triton (generated kernels), inductor, or auto: triton where it is right and faster
cuda_graph: auto  # true, false, or auto: on NVIDIA GPUs
overlap: auto  # run a step's updates beside its physics, without its transitions; auto: on NVIDIA GPUs
precision: float32  # of matrix products; or tf32, on a GPU; or bfloat16, in updates and planning
deterministic: false  # ask torch for repeatable GPU functions; the CPU always repeats
processes: 1  # data-parallel ranks on this machine, each with env.num_envs environments and a replay
threads: null  # each process's CPU threads; null: its share of the machine's cores, up to 8
stop_at_return: null  # stop once an evaluation reaches this
max_minutes: null  # stop after this long; a resumed run gets as long again
