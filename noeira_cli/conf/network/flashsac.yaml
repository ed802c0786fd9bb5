# FlashSAC's published size: critics of two residual blocks, 256 wide, and an actor of two, 128 wide.
name: flashsac
_target_: noeira_cli.agents.flashsac.FlashNetwork
hidden: [256, 256]  # one entry for each block
actor_hidden: [128, 128]
widening: 4  # of a block's inner layer; null: plain layers in place of blocks, as in XQC
normalize_obs: false  # its first layer is a batch norm
