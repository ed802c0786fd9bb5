# The agent that a command gets if it names none, for the tasks that train.yaml's agent is not tuned for.
# The keys are as in tuned/: an env, or an env and a robot's preset.
rough: flashsac
reach: flashsac
lift: flashsac
joystick_humanoid: flashsac
