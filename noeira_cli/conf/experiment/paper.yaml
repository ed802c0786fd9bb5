# @package _global_
# A baseline to cite: the agent's published settings, with one environment. Add agent= and env=.
tuned: paper  # the entry paper of the agent's table in tuned/, or one such as paper_half_cheetah
