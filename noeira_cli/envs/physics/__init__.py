"""The MuJoCo back ends, behind one interface."""
