"""`apply_rotary_embedding`."""
