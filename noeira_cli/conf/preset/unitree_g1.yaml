# Menagerie's G1. The bent knees are Holosoma's. With its softer hips, a step cannot catch a push from behind.
extends: humanoid
feet: [left_ankle_roll_link, right_ankle_roll_link]
hold: [waist, shoulder, elbow, wrist]
home: {hip_pitch: -0.312, knee: 0.669, ankle_pitch: -0.363}
kp: {default: 40, hip: 100, knee: 120, ankle_roll: 28, waist: 200, wrist: 17}
kd: {default: 2, hip: 3.5, knee: 4.5, waist: 6, wrist: 1}
joint_damping: 0
