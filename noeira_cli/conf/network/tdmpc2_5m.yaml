# TD-MPC2's world model, with 5 million parameters. Its default.
name: tdmpc2_5m
_target_: noeira_cli.networks.world_model.WorldModel
hidden: [512, 512]
encoder_hidden: [256]
latent: 512
critics: 5
activation: mish
dropout: 0.01  # after each critic's first layer
normalize_obs: false
