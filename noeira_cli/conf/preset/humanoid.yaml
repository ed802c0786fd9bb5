# What suits any two-legged robot of about a child's size. Add its gains, and the joints to hold.
timestep: 0.005
mirror: true
action_scale: 0.5
gait_frequency: 1.5
step_height: 0.08
max_tilt: 0.9
forward_speed: [-0.6, 1.0]
sideways_speed: [-0.4, 0.4]
turning_rate: [-0.8, 0.8]
rewards.alive: 1.0
rewards.foot_tilt: -2.0
rewards.narrow_stance: -2.0
rewards.splay: -1.0
rewards.wobble: -0.15
rewards.height: -10.0
