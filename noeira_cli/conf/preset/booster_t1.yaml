# Menagerie's T1. Its keyframe's knees are so straight that bending them hardly lifts a foot, so they are bent further.
extends: humanoid
hold: [AAHead_yaw, Head_pitch, Shoulder, Elbow, Waist]
home: {Hip_Pitch: -0.35, Knee: 0.75, Ankle_Pitch: -0.4}
kp: {default: 75, Hip: 120, Knee: 150, Waist: 200, Ankle: 40}
kd: {default: 4, Knee: 5, Ankle: 2}
