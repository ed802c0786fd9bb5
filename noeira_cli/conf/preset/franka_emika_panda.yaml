# Menagerie's Panda. Its gripper squeezes with only 2 N, and at the model's own gains each step jerks the cube out.
timestep: 0.005
kp: {default: 1000, joint5: 300, joint6: 300, joint7: 100}
kd: {default: 120, joint5: 35, joint6: 35, joint7: 12}
action_scale: 0.035
