# For a two-legged robot, as tuned on G1. Add its gains, and the joints to hold.
timestep: 0.005
mirror: true
action_scale: 0.6
gait_frequency: 1.8
march_in_place: true  # one that stands still is slow to learn the step that catches a push
max_tilt: 0.9
forward_speed: [-0.6, 1.0]
sideways_speed: [-0.4, 0.4]
turning_rate: [-0.8, 0.8]
push_speed: [[300_000, 0.0], [900_000, 0.5]]
push_seconds: [[2_000_000, 2.0], [2_600_000, 5.0]]  # more pushes than at the end, or near falls are too rare to learn from
reward_floor: null
# Standing is safe at first, so stepping is paid well until it has been learned.
rewards.march: [[400_000, 1.5], [800_000, 0.3]]
rewards.clearance: [[400_000, 4.0], [800_000, 2.0]]
rewards.gait: [[400_000, 2.5], [800_000, 1.5]]
rewards.alive: 3.0
rewards.speed_error: -2.5
rewards.yaw_error: -1.0
rewards.action_rate: -0.3
rewards.foot_tilt: -2.0
rewards.narrow_stance: -2.0
rewards.splay: -0.5
rewards.wobble: -0.15
rewards.height: -3.0
