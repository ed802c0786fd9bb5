# Menagerie's T1. Nothing but its gains and names differs from the humanoid preset.
extends: humanoid
hold: [AAHead_yaw, Head_pitch, Shoulder, Elbow, Waist]
kp: {default: 75, Ankle: 28}
kd: {default: 4, Ankle: 1.8}
