# Menagerie's Go1. Its joints' damping stands for the motors' own control, which kd replaces.
kp: 35
kd: 0.5
joint_damping: 0
timestep: 0.005
