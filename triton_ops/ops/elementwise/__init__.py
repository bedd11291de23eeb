"""Elementwise addition or multiplication, fused with an activation."""
