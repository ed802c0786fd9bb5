# Convolutions for images, then linear layers that also get the other observations. For PPO, DQN and SAC.
name: cnn
_target_: noeira_cli.networks.cnn.CNN
convolutions: auto  # by the image's size; or a list of [channels, kernel, stride]
features: auto  # for each image: 512 from 36 pixels a side, and 128 below that
channels: auto  # or first or last: the channels' axis
frame_stack: 1  # the latest frames that the network sees together
shift: 0  # DrQ's augmentation: in updates, images move by up to this many pixels. 4 suits 84 x 84
hidden: [256]
actor_hidden: null  # null: as hidden
activation: relu  # of the hidden layers
layer_norm: false
normalize_obs: false  # the observations that are not images
