# Menagerie's H1, with only its own gains and names.
extends: humanoid
hold: [torso, shoulder, elbow]
kp: {default: 100, hip: 200, knee: 250, ankle: 40, torso: 300}
kd: {default: 2, hip: 5, knee: 6, torso: 6}
