# @package _global_
# A good policy soon, on any task with continuous actions: FlashSAC, sized for the device. Add env=.
defaults:
  - override /agent: flashsac

tuned: fast  # the entry fast_cpu or fast_gpu of tuned/flashsac.yaml
