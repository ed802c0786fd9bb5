<mujoco model="quadruped">
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" damping="0.5" armature="0.01"/>
    <geom contype="1" conaffinity="0" rgba="0.9 0.5 0.2 1"/>
    <position kp="25" inheritrange="1" forcerange="-10 10"/>
    <default class="limb">
      <geom type="capsule" fromto="0 0 0 0 0 -0.15" size="0.02"/>
    </default>
  </default>
  <asset>
    <mesh name="hull" vertex="0.24 0.08 -0.04  0.24 -0.08 -0.04  -0.22 0.08 -0.04  -0.22 -0.08 -0.04
                              0.16 0.06 0.04  0.16 -0.06 0.04  -0.2 0.06 0.04  -0.2 -0.06 0.04"/>
  </asset>
  <worldbody>
    <body name="torso" pos="0 0 0.33">
      <freejoint/>
      <geom type="mesh" mesh="hull" mass="3" contype="0" rgba="0.3 0.5 0.9 1"/>
      <body name="front_left_thigh" pos="0.18 0.1 0">
        <joint name="front_left_hip" range="-0.4 1.6"/>
        <geom class="limb"/>
        <body name="front_left_shin" pos="0 0 -0.15">
          <joint name="front_left_knee" range="-2.2 -0.2"/>
          <geom class="limb"/>
        </body>
      </body>
      <body name="front_right_thigh" pos="0.18 -0.1 0">
        <joint name="front_right_hip" range="-0.4 1.6"/>
        <geom class="limb"/>
        <body name="front_right_shin" pos="0 0 -0.15">
          <joint name="front_right_knee" range="-2.2 -0.2"/>
          <geom class="limb"/>
        </body>
      </body>
      <body name="back_left_thigh" pos="-0.18 0.1 0">
        <joint name="back_left_hip" range="-0.4 1.6"/>
        <geom class="limb"/>
        <body name="back_left_shin" pos="0 0 -0.15">
          <joint name="back_left_knee" range="-2.2 -0.2"/>
          <geom class="limb"/>
        </body>
      </body>
      <body name="back_right_thigh" pos="-0.18 -0.1 0">
        <joint name="back_right_hip" range="-0.4 1.6"/>
        <geom class="limb"/>
        <body name="back_right_shin" pos="0 0 -0.15">
          <joint name="back_right_knee" range="-2.2 -0.2"/>
          <geom class="limb"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="front_left_hip" joint="front_left_hip"/>
    <position name="front_left_knee" joint="front_left_knee"/>
    <position name="front_right_hip" joint="front_right_hip"/>
    <position name="front_right_knee" joint="front_right_knee"/>
    <position name="back_left_hip" joint="back_left_hip"/>
    <position name="back_left_knee" joint="back_left_knee"/>
    <position name="back_right_hip" joint="back_right_hip"/>
    <position name="back_right_knee" joint="back_right_knee"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.275 1 0 0 0  0.6 -1.2  0.6 -1.2  0.6 -1.2  0.6 -1.2"/>
  </keyframe>
</mujoco>
