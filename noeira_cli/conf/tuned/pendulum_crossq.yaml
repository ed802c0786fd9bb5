# @package _global_
total_steps: 10_000
