# Menagerie's G1. UNTUNED: it builds and steps, but has not been trained to walk. The gains are MuJoCo Playground's.
untuned: true
kp: {default: 75, ankle_pitch: 20, ankle_roll: 2, wrist: 2}
kd: {default: 2, ankle_pitch: 1, ankle_roll: 0.2, wrist: 0.2}
joint_damping: 0
timestep: 0.004
action_scale: 0.5
gait_frequency: 1.4
step_height: 0.1
