# @package _global_
total_steps: 5_000
