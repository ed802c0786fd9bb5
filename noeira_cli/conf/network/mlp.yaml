# Linear layers with ReLU between them.
name: mlp
_target_: noeira_cli.networks.mlp.MLP
hidden: [256, 256]
actor_hidden: null  # null: as hidden
activation: relu  # or tanh, elu, gelu, silu, mish, leaky_relu
layer_norm: false
dropout: 0.0  # after the first layer, during updates
normalize_obs: false  # by their running mean and deviation
cnn_for_images: true  # pictures get network=cnn instead, unless you chose this network yourself
