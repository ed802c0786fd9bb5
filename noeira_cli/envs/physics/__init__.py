"""The two MuJoCo back ends, behind one interface."""
