# Menagerie's T1. UNTUNED: it adds only gains and names to the humanoid preset, and has not learned to walk.
extends: humanoid
hold: [AAHead_yaw, Head_pitch, Shoulder, Elbow, Waist]
kp: {default: 75, Ankle: 28}
kd: {default: 4, Ankle: 1.8}
