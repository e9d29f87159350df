"""The compiled drivers: they check arrays, plan chunks and call the loops in src_c."""
