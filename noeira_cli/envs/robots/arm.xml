<!-- The robot of env=reach and env=lift when no env.model is given: five joints, 0.7 m long, with two fingers. -->
<mujoco model="noeira arm">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <visual>
    <headlight diffuse="0.6 0.6 0.6" ambient="0.35 0.35 0.35" specular="0 0 0"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.85 0.9 0.95" rgb2="0.55 0.65 0.8" width="64" height="384"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.8 0.8 0.78" rgb2="0.7 0.7 0.68" width="64" height="64"/>
    <material name="tiles" texture="tiles" texuniform="true" texrepeat="4 4"/>
  </asset>
  <default>
    <joint axis="0 1 0" range="-2.5 2.5" armature="0.05" damping="0.5"/>
    <geom type="capsule" size="0.025" conaffinity="0" density="500" rgba="0.25 0.27 0.3 1"/>
    <position kp="400" kv="25" inheritrange="1" forcerange="-30 30"/>
    <default class="finger">
      <joint type="slide" range="0 0.04" armature="0.1" damping="10"/>
      <geom type="box" pos="0 0.005 0.02" size="0.012 0.005 0.02" friction="1.2"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 3" dir="-0.2 0.2 -1" directional="true" diffuse="0.4 0.4 0.4"/>
    <geom name="table" type="plane" size="0 0 0.1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <body name="turret" pos="0 0 0.2">
      <joint name="swivel" axis="0 0 1"/>
      <geom fromto="0 0 -0.15 0 0 0" size="0.04"/>
      <body name="upper_arm">
        <joint name="shoulder"/>
        <geom fromto="0 0 0 0 0 0.3"/>
        <body name="forearm" pos="0 0 0.3">
          <joint name="elbow"/>
          <geom fromto="0 0 0 0 0 0.3" size="0.02"/>
          <body name="wrist" pos="0 0 0.3">
            <joint name="wrist_pitch"/>
            <geom type="sphere"/>
            <body name="hand" pos="0 0 0.04">
              <joint name="wrist_roll" axis="0 0 1"/>
              <geom type="box" size="0.015 0.05 0.012"/>
              <body name="left_finger" pos="0 0 0.025" childclass="finger">
                <joint name="left_finger"/>
                <geom/>
              </body>
              <body name="right_finger" pos="0 0 0.025" euler="0 0 3.14159265" childclass="finger">
                <joint name="right_finger"/>
                <geom/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <equality>
    <joint joint1="left_finger" joint2="right_finger" solref="0.01 1"/>
  </equality>
  <actuator>
    <position joint="swivel"/>
    <position joint="shoulder"/>
    <position joint="elbow"/>
    <position joint="wrist_pitch"/>
    <position joint="wrist_roll"/>
    <position name="gripper" joint="left_finger" kp="300" kv="0"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0.1 1.8 1.2416 0 0.04 0.04"/>
  </keyframe>
</mujoco>
