# Linear layers with ReLU between them.
name: mlp
_target_: noeira_cli.networks.mlp.MLP
hidden: [256, 256]
