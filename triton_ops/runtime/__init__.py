"""Launch planning, cached per shape bucket: layouts, configs, grids and buffers."""
