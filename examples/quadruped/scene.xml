<mujoco model="quadruped on a floor">
  <include file="robot.xml"/>
  <option timestep="0.004"/>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.3 0.3 0.3" rgb2="0.5 0.5 0.5" width="64" height="64"/>
    <material name="floor" texture="tiles" texuniform="true" texrepeat="3 3"/>
  </asset>
  <worldbody>
    <light pos="0 0 3" dir="0 0.3 -1" directional="true"/>
    <geom name="floor" type="plane" size="0 0 0.1" conaffinity="1" material="floor" rgba="1 1 1 1"/>
  </worldbody>
</mujoco>
