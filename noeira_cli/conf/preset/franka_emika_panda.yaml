# Menagerie's Panda. It keeps its own gains.
timestep: 0.005
