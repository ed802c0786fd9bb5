# Yours: network._target_=file.py:Class
name: custom
_target_: ???
normalize_obs: false
# The class is built with (inputs, outputs). Any further key is passed to it too.
