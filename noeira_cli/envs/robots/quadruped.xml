<!-- The robot of env=joystick when no env.model is given: 9 kg, with three joints in each leg. -->
<mujoco model="noeira quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <visual>
    <headlight diffuse="0.6 0.6 0.6" ambient="0.35 0.35 0.35" specular="0 0 0"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.85 0.9 0.95" rgb2="0.55 0.65 0.8" width="64" height="384"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.8 0.8 0.78" rgb2="0.7 0.7 0.68" width="64" height="64"/>
    <material name="tiles" texture="tiles" texuniform="true" texrepeat="2 2"/>
  </asset>
  <default>
    <joint axis="0 1 0" armature="0.01" damping="0.05"/>
    <geom type="capsule" conaffinity="0" rgba="0.25 0.27 0.3 1"/>
    <position kp="30" kv="0.6" inheritrange="1" forcerange="-22 22"/>
    <default class="roll">
      <joint axis="1 0 0" range="-0.8 0.8"/>
      <geom type="sphere" size="0.04" mass="0.45"/>
    </default>
    <default class="hip">
      <joint range="-0.6 2.2"/>
      <geom fromto="0 0 0 0 0 -0.19" size="0.02" mass="0.6"/>
    </default>
    <default class="knee">
      <joint range="-2.6 -0.6"/>
      <geom fromto="0 0 0 0 0 -0.16" size="0.012" mass="0.14"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.19" size="0.022" mass="0.05" priority="1" friction="0.8"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 3" dir="-0.2 0.2 -1" directional="true" diffuse="0.4 0.4 0.4"/>
    <geom name="floor" type="plane" size="0 0 0.1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.41">
      <freejoint/>
      <geom type="box" size="0.19 0.07 0.045" mass="3.8" rgba="0.9 0.45 0.15 1"/>
      <geom type="box" pos="0.22 0 0.015" size="0.03 0.045 0.028" mass="0.25"/>
      <body name="front_left_shoulder" pos="0.17 0.07 0">
        <joint name="front_left_roll" class="roll"/>
        <geom class="roll"/>
        <body name="front_left_thigh" pos="0 0.055 0">
          <joint name="front_left_hip" class="hip"/>
          <geom class="hip"/>
          <body name="front_left_shin" pos="0 0 -0.19">
            <joint name="front_left_knee" class="knee"/>
            <geom class="knee"/>
            <geom name="front_left" class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_shoulder" pos="0.17 -0.07 0">
        <joint name="front_right_roll" class="roll"/>
        <geom class="roll"/>
        <body name="front_right_thigh" pos="0 -0.055 0">
          <joint name="front_right_hip" class="hip"/>
          <geom class="hip"/>
          <body name="front_right_shin" pos="0 0 -0.19">
            <joint name="front_right_knee" class="knee"/>
            <geom class="knee"/>
            <geom name="front_right" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_shoulder" pos="-0.17 0.07 0">
        <joint name="rear_left_roll" class="roll"/>
        <geom class="roll"/>
        <body name="rear_left_thigh" pos="0 0.055 0">
          <joint name="rear_left_hip" class="hip"/>
          <geom class="hip"/>
          <body name="rear_left_shin" pos="0 0 -0.19">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="knee"/>
            <geom name="rear_left" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_shoulder" pos="-0.17 -0.07 0">
        <joint name="rear_right_roll" class="roll"/>
        <geom class="roll"/>
        <body name="rear_right_thigh" pos="0 -0.055 0">
          <joint name="rear_right_hip" class="hip"/>
          <geom class="hip"/>
          <body name="rear_right_shin" pos="0 0 -0.19">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="knee"/>
            <geom name="rear_right" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_left_roll"/>
    <position joint="front_left_hip"/>
    <position joint="front_left_knee"/>
    <position joint="front_right_roll"/>
    <position joint="front_right_hip"/>
    <position joint="front_right_knee"/>
    <position joint="rear_left_roll"/>
    <position joint="rear_left_hip"/>
    <position joint="rear_left_knee"/>
    <position joint="rear_right_roll"/>
    <position joint="rear_right_hip"/>
    <position joint="rear_right_knee"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.287 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
