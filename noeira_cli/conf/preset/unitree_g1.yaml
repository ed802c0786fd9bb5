# Menagerie's G1. The legs' gains and the bent knees are Holosoma's.
extends: humanoid
feet: [left_ankle_roll_link, right_ankle_roll_link]
hold: [waist, shoulder, elbow, wrist]
home: {hip_pitch: -0.312, knee: 0.669, ankle_pitch: -0.363}
kp: {default: 40, hip_roll: 99, knee: 99, ankle: 28.5, waist: 200, wrist: 17}
kd: {default: 2.56, hip_roll: 6.3, knee: 6.3, ankle: 1.8, waist: 6, wrist: 1}
joint_damping: 0
